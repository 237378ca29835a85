"""`treadle export`: its config and its one call."""

from collections.abc import Sequence
from dataclasses import dataclass

from treadle import trainer
from treadle.trainer.exporting import ExportOptions, export_checkpoint


@dataclass(frozen=True, kw_only=True)
class Config:
    export: ExportOptions


async def export(config: Config) -> None:
    """Turns a checkpoint into a folder that transformers loads, on the CPU."""
    checkpoint = await export_checkpoint(config.export)
    print(f"The model of {checkpoint} is in {config.export.to}.")


def main(argv: Sequence[str] | None = None) -> None:
    trainer.run_command("export", Config, export, argv)


if __name__ == "__main__":
    main()
