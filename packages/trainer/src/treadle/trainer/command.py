"""The command line of an app."""

import argparse
import asyncio
import os
import signal
import sys
import traceback
from collections.abc import Callable, Coroutine, Sequence
from itertools import starmap
from pathlib import Path
from typing import Any, TypeVar

from treadle.protocol import SamplerLost, UserError
from treadle.trainer import verl
from treadle.trainer.cluster import RankLost
from treadle.trainer.config import as_yaml, describe_keys, fit_to_show, load_config
from treadle.trainer.stopping import Stopped
from treadle.trainer.values import as_override

C = TypeVar("C")


def run_command(
    name: str,
    schema: type[C],
    app: Callable[[C], Coroutine[Any, Any, None]],
    argv: Sequence[str] | None,
    *,
    verl_distills: Callable[[], Any] | None = None,
) -> None:
    """Reads the config and runs `app`. A fault of the user's exits with status 2 and no traceback.

    With `verl_distills`, which gives `Config` and `train` for lines that distil, it takes `--verl`.
    """
    keys = (f"  {key} ({default})\n      {meaning}" for key, default, meaning in describe_keys(schema))
    parser = argparse.ArgumentParser(
        prog=f"treadle {name}",
        description=app.__doc__,
        epilog="keys, with their defaults:\n" + "\n".join(keys),
        formatter_class=argparse.RawDescriptionHelpFormatter,
    )
    parser.add_argument("--config", type=Path, metavar="FILE", help="a YAML file of keys")
    parser.add_argument("--print-config", action="store_true", help="print the whole config, and stop")
    parser.add_argument("overrides", nargs="*", metavar="key=value", help="replaces what the file says")
    if verl_distills:
        _add_verl_flags(parser, sys.argv[1:] if argv is None else argv)
    arguments = parser.parse_intermixed_args(argv)
    os.chdir(os.environ.get("BUILD_WORKING_DIRECTORY", "."))  # where the user of `bazel run` stands
    config: Any = None

    def complain(message: str) -> None:
        print(fit_to_show(message, config), file=sys.stderr)

    sys.excepthook = lambda _, error, __: complain("".join(traceback.format_exception(error)).rstrip())
    try:
        if verl_distills and arguments.verl:
            line = _translated(schema, arguments)
            if line.distills:
                schema, app = verl_distills().Config, verl_distills().train
            config = _config_of(schema, line)
        else:
            config = load_config(schema, arguments.config, arguments.overrides)
        if arguments.print_config:
            print(as_yaml(config), end="")
        else:
            if hasattr(config, "model"):
                verl.refuse_checkpoint(config.model.path)
            asyncio.run(_until_terminated(app(config)))
    except UserError as error:
        complain(f"error: {error}")
        sys.exit(2)
    except (RankLost, SamplerLost) as loss:
        complain(f"error: {loss}\nThe same command resumes from the last checkpoint.")
        sys.exit(1)
    except Stopped as stop:
        print(f"Saved and stopped: {stop}. The same command resumes.", file=sys.stderr)
        sys.exit(stop.status)
    except (KeyboardInterrupt, asyncio.CancelledError) as stop:
        print("Interrupted. The same command resumes from the last checkpoint.", file=sys.stderr)
        sys.exit(128 + (signal.SIGINT if isinstance(stop, KeyboardInterrupt) else signal.SIGTERM))


def _add_verl_flags(parser: argparse.ArgumentParser, argv: Sequence[str]) -> None:
    parser.add_argument("--verl", action="store_true", help="take verl's keys; with --help, list them")
    if "--verl" in argv:
        parser.add_argument("--config-name", "-cn", metavar="NAME", help="as in Hydra")
        parser.add_argument("--config-path", "--config-dir", "-cp", "-cd", type=Path, metavar="FOLDER")
        parser.epilog = "verl's keys, with their defaults:\n" + verl.describe_table()


def _translated(schema: type, arguments: argparse.Namespace) -> verl.Translation:
    if arguments.config:
        raise UserError(
            "--config: with --verl, name a file of verl's keys by --config-path and --config-name."
        )
    ours = {key for key, _, _ in describe_keys(schema)}
    return verl.translate(arguments.overrides, ours, arguments.config_path, arguments.config_name)


def _config_of(schema: type[C], line: verl.Translation) -> C:
    try:
        config = load_config(schema, None, [*starmap(as_override, line.values.items()), *line.own])
    except UserError as error:
        raise line.traced(error) from None
    print(line.report, file=sys.stderr)
    return config


async def _until_terminated(work: Coroutine[Any, Any, None]) -> None:
    """SIGTERM unwinds it as Ctrl-C does, which ends the workers and restores the terminal."""
    task = asyncio.create_task(work)
    before = signal.signal(signal.SIGTERM, lambda *_: task.get_loop().call_soon_threadsafe(task.cancel))
    try:
        await task
    finally:
        signal.signal(signal.SIGTERM, before)
