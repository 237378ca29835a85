"""Chooses what a reward function is given, by the names that it takes."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, Literal

from treadle.rollout.rewards.siblings import Call

# What a reward may take, and the names under which a batched one takes lists of them.
_ARGUMENTS = {
    "data_source": "data_sources",
    "solution_str": "solution_strs",
    "ground_truth": "ground_truths",
    "extra_info": "extra_infos",
    "messages": "conversations",
}
_COSTLY = ("messages", "conversations")  # to send, so that only a function which names them gets them
_OF_TRL = ("prompts", "completions", "completion_ids", "trainer_state", "log_metric", "log_extra")
_IF_NO_COLUMN = ("data_source", "ground_truth", "extra_info")  # for a function of TRL's that names them


@dataclass(frozen=True, kw_only=True)
class Signature:
    """What a worker says of its function. The names leave out those that `reward.options` fills."""

    kind: Literal["single", "batched", "trl"]
    names: list[str]
    required: list[str]  # those without a default
    takes_any: bool
    options: list[str]  # the entries of `reward.options` that it takes
    concurrent: bool

    @property
    def offered(self) -> dict[str, str]:
        """Each name that treadle fills, and the entry of a call that it comes from."""
        if self.kind == "batched":
            return {plural: name for name, plural in _ARGUMENTS.items()}
        return {name: name for name in (_ARGUMENTS if self.kind == "single" else _OF_TRL + _IF_NO_COLUMN)}

    @property
    def needs_answer(self) -> bool:
        """Whatever the row's columns."""
        return self.kind != "trl" and "ground_truth" in map(self.offered.get, self.required)

    def lacking(self, columns: Sequence[str], *, has_answer: bool) -> list[str]:
        """The arguments without a default for which such a row has nothing."""
        offered = [name for name, entry in self.offered.items() if has_answer or entry != "ground_truth"]
        return [name for name in self.required if name not in offered and name not in columns]

    def of_one(self, call: Call) -> dict[str, Any]:
        """A column that is null leaves an argument its default, as one that is absent does."""
        given = self._taken(call["columns"])
        optional = {*self.names} - {*self.required}
        given = {name: value for name, value in given.items() if value is not None or name not in optional}
        for name, entry in self.offered.items():
            given.pop(name, None)
            if name in self.names or (self.takes_any and name not in _COSTLY):
                # A row with no answer under data.answer_key may have a column ground_truth.
                given[name] = call["columns"].get(entry) if call[entry] is None else call[entry]
        return given

    def of_many(self, calls: Sequence[Call]) -> dict[str, Any]:
        """Each argument is a list, with None for a row that lacks the column."""
        rows = [self._for_trl(call) if self.kind == "trl" else self.of_one(call) for call in calls]
        names = dict.fromkeys(name for row in rows for name in row)
        return {name: [row.get(name) for row in rows] for name in names}

    def _for_trl(self, call: Call) -> dict[str, Any]:
        """A prompt of text gets text as its completion, and one of messages gets messages."""
        given = {name: value for name, value in call["columns"].items() if name != "prompt"}
        given |= {n: call[n] for n in _IF_NO_COLUMN if n in self.names and given.get(n) is None}
        prompt = call["prompt"]
        completion = call["solution_str"] if isinstance(prompt, str) else [*call["messages"][len(prompt) :]]
        own = {"prompts": prompt, "completions": completion, "completion_ids": call["completion_ids"]}
        return self._taken(given | own | {"trainer_state": call["progress"]})

    def _taken(self, values: dict[str, Any]) -> dict[str, Any]:
        """A column that only another source has is None."""
        absent = dict.fromkeys(name for name in self.required if name not in self.offered)
        return absent | {
            name: value
            for name, value in values.items()
            if name in self.names or (self.takes_any and name not in self.options)
        }
