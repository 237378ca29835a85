"""`treadle generate`: its config and its one call."""

from collections.abc import Sequence

from treadle import trainer
from treadle.trainer.generation import GenerationConfig as Config
from treadle.trainer.generation import write_generations


@trainer.restarting
async def generate(config: Config) -> None:
    """Writes a model's responses to each prompt to a JSON Lines or Parquet file, with any rewards."""
    await write_generations(config)


def main(argv: Sequence[str] | None = None) -> None:
    trainer.run_command("generate", Config, generate, argv)


if __name__ == "__main__":
    main()
