"""Writes and reads torch's distributed checkpoints, in a folder or at an fsspec URL."""

import warnings
from concurrent.futures import Future, ThreadPoolExecutor
from pathlib import Path
from typing import Any

import torch

from treadle.engines.flushing import flushing
from treadle.engines.ranks import Group

State = dict[str, Any]

# One for all engines, so that every rank writes their checkpoints in the same order.
_WRITER = ThreadPoolExecutor(max_workers=1, thread_name_prefix="treadle-checkpoint")


def save(state: State, path: str | Path, group: Group) -> None:
    _in_turn("save", state, path, group)


def load(state: State, path: str | Path, group: Group) -> None:
    """Fills the tensors of `state`."""
    _in_turn("load", state, path, group)


def save_in_background(state: State, path: str | Path, group: Group, device: torch.device) -> Future[None]:
    """Nothing else may write to the tensors of `state`."""

    def write() -> None:
        if device.type != "cpu":  # or else torch takes memory on the first device
            torch.get_device_module(device).set_device(device)
        try:
            _run("save", state, path, group)
        finally:
            state.clear()  # an exception would keep the copy alive

    return _WRITER.submit(write)


def _in_turn(action: str, state: State, path: str | Path, group: Group) -> None:
    _WRITER.submit(lambda: None).result()
    _run(action, state, path, group)


def _run(action: str, state: State, path: str | Path, group: Group) -> None:
    import torch.distributed.checkpoint as dcp  # slow to import

    # Left in place, since `catch_warnings` is not safe beside other threads.
    warnings.filterwarnings("ignore", "torch.distributed is disabled")
    where = path if "://" in str(path) else Path(path)
    own = [where / f"__{group.rank}_0.distcp"] if action == "save" and isinstance(where, Path) else []
    try:
        with flushing(lambda: own):
            getattr(dcp, action)(
                state, checkpoint_id=where, process_group=group.handle, no_dist=group.size == 1
            )
    except dcp.CheckpointException as error:  # it is no Exception, and wraps the one that matters
        cause, _ = next(iter(error.failures.values()))
        raise OSError(f"cannot {action} {path}: {type(cause).__name__}: {cause}") from cause
    except (ImportError, RuntimeError) as error:
        if isinstance(error, RuntimeError) and "StorageWriter" not in str(error):
            raise  # a rank that does not answer, and not a URL that nothing serves
        raise OSError(f"cannot {action} {path}: {error!r}") from error
