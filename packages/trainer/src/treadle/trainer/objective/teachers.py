"""The frozen models that a student learns from: their options, their checks and their log-probs."""

import contextlib
import itertools
import math
import re
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Self

import numpy as np

from treadle.engines import EngineOptions, ModelOptions, models
from treadle.protocol import DataProto, UserError, option
from treadle.trainer.cluster import EngineHandle
from treadle.trainer.config import Config
from treadle.trainer.data import Inputs
from treadle.trainer.run import Run


@dataclass(frozen=True, kw_only=True)
class TeacherOptions(EngineOptions):
    """The frozen models to learn from. They have the student's tokenizer, and compute in model.dtype."""

    path: str | None = option(
        None, "A hub id or a folder, for the data sources that by_source lacks.", path=True, min_length=1
    )
    by_source: dict[str, str] = option(dict, "A hub id or a folder for each data_source.", path=True)
    temperature: float | None = option(None, "Divides their logits; null is rollout.temperature.", gt=0)
    trust_remote_code: bool = option(False, "Allow Python code that comes with them to run.")

    def as_models(self, student: ModelOptions) -> dict[str, ModelOptions]:
        """Each once, under a key that names it."""
        keys = {path: f"teacher.by_source.{source}" for source, path in self.by_source.items()}
        keys |= {self.path: "teacher.path"} if self.path else {}
        if not keys:
            raise UserError("teacher.path: name a teacher here, or one for each source in teacher.by_source.")
        return {
            key: ModelOptions(
                path=path,
                dtype=student.dtype,
                compile=student.compile,
                trust_remote_code=self.trust_remote_code,
            )
            for path, key in keys.items()
        }

    def check_models(self, student: ModelOptions, top_k: int | None) -> None:
        """Reads their configs and tokenizers. The tables of embeddings may be padded to any size."""
        models.load_config(student)  # its errors are the clearer ones
        ours = models.load_tokenizer(student).get_vocab()
        for key, model in self.as_models(student).items():
            with _naming(key):
                size, theirs = _table_size(model), models.load_tokenizer(model).get_vocab()
            if odd := ours.items() ^ theirs.items():
                token, _ = min(odd, key=lambda entry: entry[::-1])
                raise UserError(
                    f"{key}: {model.path} has another vocabulary than {student.path}. The id of {token!r} is "
                    f"{theirs.get(token, 'missing')} in the teacher and {ours.get(token, 'missing')} in the "
                    "student. Choose a teacher with the student's tokenizer."
                )
            if (top_k or 0) > size:
                raise UserError(f"distill.top_k: {model.path} has only {size:,} tokens.")


@dataclass(frozen=True)
class _Teacher:
    engine: EngineHandle
    sources: list[str]
    size: int  # of its table of embeddings


@dataclass(frozen=True)
class Teachers:
    """Each row is read by the teacher of its data source."""

    teachers: list[_Teacher]
    student_size: int
    top_k: int

    @classmethod
    async def start(cls, run: Run, config: Config, options: TeacherOptions, top_k: int | None) -> Self:
        """Checks the teachers against the data, and only then loads them."""
        sources, named = _sources(options, run.inputs), options.as_models(config.model)
        for key, model in named.items():
            _check_reads(key, model, config, run.inputs, sources[model.path])
        temperature, teachers = options.temperature or config.rollout.temperature, []
        for number, (key, model) in enumerate(named.items(), 1):
            role = f"teacher_{number}" if len(named) > 1 else "teacher"
            with _naming(key):
                engine = await run.engine(role, options, model=model, temperature=temperature)
            teachers.append(_Teacher(engine, sources[model.path], _table_size(model)))
        return cls(teachers, _table_size(config.model), top_k or 0)

    async def infer(self, batch: DataProto) -> DataProto:
        """`teacher_logp`, and with `top_k` also `topk_ids` and `teacher_topk_logp`."""
        parts, order = [], []
        for teacher in self.teachers:
            if len(rows := np.flatnonzero(np.isin(batch["data_source"], teacher.sources))):
                parts.append(await self._infer(teacher, batch[rows]))
                order.append(rows)
        return parts[0] if len(parts) == 1 else DataProto.concat(parts)[np.concatenate(order).argsort()]

    async def _infer(self, teacher: _Teacher, part: DataProto) -> DataProto:
        # Either model may choose an id from the padding of its table, which the other's table lacks.
        part.set_flat("tokens", part.flat("tokens").clamp(max=teacher.size - 1))
        found = await teacher.engine.infer(part, ["logp"], self.top_k)
        taught = {"teacher_logp": found.flat("logp")}
        if self.top_k:
            unknown = found.flat("topk_ids") >= self.student_size
            taught["topk_ids"] = found.flat("topk_ids").masked_fill(unknown, 0)
            taught["teacher_topk_logp"] = found.flat("topk_logp").masked_fill(unknown, -math.inf)
        return DataProto(part.offsets, taught)


def _sources(options: TeacherOptions, inputs: Inputs) -> dict[str, list[str]]:
    """The data sources of each teacher's path."""
    first = {kind.data_source: kind.place for kind in reversed(inputs.kinds)}
    if unknown := options.by_source.keys() - first.keys():
        known = ", ".join(sorted(first)[:20])
        raise UserError(f"teacher.by_source.{min(unknown)}: no row has this data source. There are {known}.")
    sources: dict[str, list[str]] = {}
    for source, place in first.items():
        if not (path := options.by_source.get(source, options.path)):
            raise UserError(
                f"{place}: the data source {source!r} has no teacher. "
                "Add it to teacher.by_source, or set teacher.path."
            )
        sources.setdefault(path, []).append(source)
    if options.path and options.path not in sources:
        raise UserError("teacher.path: this has no effect, as by_source has every source. Leave it out.")
    return sources


def _check_reads(key: str, model: ModelOptions, config: Config, inputs: Inputs, sources: list[str]) -> None:
    """A teacher gets the student's tokens, and images as the student's processor has cut them."""
    both = models.load_config(model), models.load_config(config.model)
    context = models.context_length(both[0]) or inputs.longest
    blind = len({each.vision_config.patch_size if models.takes_images(each) else None for each in both}) > 1
    if context >= inputs.longest and not blind:
        return
    if config.agent.enabled:
        raise UserError(f"{key}: {model.path} reads {context:,} tokens. Set agent.context_tokens to that.")
    for prompt, sampling in itertools.chain(
        zip(inputs.train.prompts, itertools.repeat(config.rollout)),
        zip(inputs.val, itertools.repeat(config.validation_sampling)),
    ):
        if prompt.data_source not in sources:
            continue
        if (size := len(prompt.tokens) + sampling.max_tokens) > context:
            raise UserError(
                f"{key}: {model.path} reads {context:,} tokens, and {prompt.place} may have {size:,} with "
                "its response. Lower rollout.max_tokens or data.max_prompt_tokens."
            )
        if blind and prompt.images:
            raise UserError(f"{key}: {model.path} does not take images as the student does ({prompt.place}).")


def _table_size(model: ModelOptions) -> int:
    return models.load_config(model).get_text_config().vocab_size


@contextlib.contextmanager
def _naming(key: str) -> Iterator[None]:
    """What loads a model names the student's keys."""
    try:
        yield
    except UserError as error:
        message = re.sub(r"^model\.path", lambda _: key, str(error))
        raise UserError(message.replace("model.trust_remote_code", "teacher.trust_remote_code")) from error
