"""`treadle export`: its config and its one call."""

from collections.abc import Sequence
from dataclasses import dataclass

from treadle import trainer


@dataclass(frozen=True, kw_only=True)
class Config:
    export: trainer.ExportOptions


async def export(config: Config) -> None:
    """Turns a checkpoint into a folder that transformers loads, on the CPU."""
    checkpoint = await trainer.export_checkpoint(config.export)
    print(f"The model of {checkpoint} is in {config.export.to}.")


def main(argv: Sequence[str] | None = None) -> None:
    trainer.run_command("export", Config, export, argv)


if __name__ == "__main__":
    main()
