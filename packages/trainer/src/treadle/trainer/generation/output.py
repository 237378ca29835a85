"""The rows of a file of generations: a prompt's own columns, and lists with an entry for each response."""

import base64
import io
import itertools
import json
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path
from typing import Any

from treadle.protocol import UserError
from treadle.rollout import answer_of
from treadle.trainer.batching import Outcome
from treadle.trainer.config import secrets_of
from treadle.trainer.data import Prompt
from treadle.trainer.generation.options import GenerationConfig

Row = dict[str, Any]

OWN_COLUMNS = (
    *("responses", "stop_reasons", "response_lengths", "conversations"),
    *("rewards", "reward_figures", "preds", "failures"),
)
_MOST_ROWS, _MOST_RESPONSES = 256, 4096  # in a row group of Parquet, which is in memory at once


class Output:
    """It refuses at once the prompts whose columns the format cannot hold."""

    def __init__(self, config: GenerationConfig, prompts: Sequence[Prompt]) -> None:
        self._config, self._prompts = config, prompts
        self._hide = secrets_of(config).hide
        self._rows_at_once = min(_MOST_ROWS, 1 + _MOST_RESPONSES // config.rollout.n)
        self._schema = self._parquet_schema() if config.output.suffix == ".parquet" else None

    def columns(self, outcomes: Sequence[Outcome]) -> Row:
        """What the episodes of one prompt add to its row."""
        columns: Row = {
            "responses": [outcome.response for outcome in outcomes],
            "stop_reasons": [outcome.stop_reason for outcome in outcomes],
            "response_lengths": [outcome.response_length for outcome in outcomes],
        }
        if self._config.agent.enabled:
            texts = [outcome.messages or "[]" for outcome in outcomes]
            # Parquet has no type for the arguments of any tool.
            columns["conversations"] = texts if self._schema else list(map(json.loads, texts))
        if self._config.has_reward:
            scores = [outcome.score or {} for outcome in outcomes]
            columns["rewards"] = [score.get("score") for score in scores]
            columns["reward_figures"] = [{k: v for k, v in each.items() if k != "score"} for each in scores]
            columns["preds"] = list(map(answer_of, scores))
        if self._config.has_reward or self._config.agent.enabled:
            columns["failures"] = [outcome.failure and self._hide(outcome.failure) for outcome in outcomes]
        return columns

    def write(self, file: Path, results: Iterable[Row]) -> None:
        """`results` are the `columns` of each prompt in turn."""
        rows = (_given(prompt) | columns for prompt, columns in zip(self._prompts, results, strict=True))
        if self._schema is None:
            with file.open("w", encoding="utf-8", errors="backslashreplace") as lines:
                lines.writelines(json.dumps(row, ensure_ascii=False, default=_as_text) + "\n" for row in rows)
            return
        import pyarrow.parquet  # slow to import

        with pyarrow.parquet.ParquetWriter(file, self._schema) as writer:
            for batch in self._batches(rows):
                writer.write_table(pyarrow.Table.from_pylist(batch, self._schema))

    def _parquet_schema(self) -> Any:
        import pyarrow as pa
        import pyarrow.parquet

        kinds = {
            "response_lengths": pa.int64(),
            "rewards": pa.float64(),
            "reward_figures": pa.map_(pa.string(), pa.float64()),
        }
        schema = pa.schema([])
        try:
            for batch in self._batches(map(_given, self._prompts)):
                schema = pa.unify_schemas(
                    [schema, pa.schema(pa.infer_type(batch))], promote_options="permissive"
                )
                pyarrow.parquet.write_table(pa.Table.from_pylist(batch, schema), io.BytesIO())
        except (pa.ArrowException, OverflowError, UnicodeError) as error:
            raise UserError(
                f"generate.to: Parquet cannot hold the data's columns, so name a .jsonl file. {error}"
            ) from None
        return pa.schema(
            [*schema, *((name, pa.list_(kinds.get(name, pa.string()))) for name in self.columns([]))]
        )

    def _batches(self, rows: Iterator[Row]) -> Iterator[list[Row]]:
        while batch := list(itertools.islice(rows, self._rows_at_once)):
            yield batch


def _given(prompt: Prompt) -> Row:
    """The row holds all that scoring it again needs, wherever the file lies."""
    row = {name: value for name, value in prompt.row.items() if name not in OWN_COLUMNS}
    if prompt.images:
        row["images"] = [
            {"bytes": image} if isinstance(image, bytes) else {"path": str(image)} for image in prompt.images
        ]
    return row | {"data_source": prompt.data_source}


def _as_text(value: object) -> str:
    return base64.b64encode(value).decode() if isinstance(value, bytes) else str(value)
