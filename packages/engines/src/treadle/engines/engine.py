"""`Engine`: micro-batches, output heads and metrics, for every role and back end."""

import contextlib
import dataclasses
import itertools
from collections.abc import Callable, Collection, Iterator, Mapping
from concurrent.futures import Future
from pathlib import Path
from typing import Any, TypeVar

import torch
from torch import Tensor

from treadle.engines import megatron
from treadle.engines.adapted import check_adapter_layout
from treadle.engines.backend import Backend, Finish
from treadle.engines.classifier import rows_to_score
from treadle.engines.fsdp import FsdpBackend
from treadle.engines.models import ModelOptions, default_device, with_score_head
from treadle.engines.network import HeadKind
from treadle.engines.options import EngineOptions, TrainOptions
from treadle.engines.packing import MicroBatch, Row, pack, pad, rows_with_loss
from treadle.engines.ranks import Ranks
from treadle.kernels import TokenStats, head_loss, token_stats
from treadle.protocol import DataProto, Loss, Metrics, Transport, UserError, Weights

T = TypeVar("T")

_OUTPUTS = {
    "logp": ("logp", "entropy", "sum_prob_squared", "topk_logp"),
    "value": ("value",),
    "score": ("score",),
}


class Engine:
    """A model that reads batches with the token fields `tokens` and `loss_mask`.

    Entry `t` of an output describes token `t`: its log-prob, and the entropy and value of the state
    in which it was chosen. Outputs are computed only under `loss_mask`. A loss that has the
    field `topk_ids`, `[tokens, k]`, may read the log-probs of those ids as the output `topk_logp`.

    Args:
        options: `TrainOptions` give it an optimizer.
        head: `logp` for a policy, `value` for a critic. `score` is for a sequence classifier, such as a
            reward model, and is `[rows, labels]`. To train, it may also start from a language model.
        temperature: that of sampling. It is part of the policy.
        replay: use the experts in the token field `routes`, `[tokens, layers, k]`, not the routers' own.
        merges: with an adapter, send the plain model's weights with it merged in, not the adapter alone.
        distributed: be one rank of torch's default process group. All ranks then make the same calls in the
            same order, each with its own rows, if any; those that split passes get the same rows.
    """

    def __init__(
        self,
        model: ModelOptions,
        options: EngineOptions | None = None,
        *,
        head: HeadKind = "logp",
        temperature: float = 1.0,
        replay: bool = False,
        merges: bool = False,
        device: torch.device | None = None,
        distributed: bool = False,
    ) -> None:
        self.device = device or default_device()
        self._options = options or EngineOptions()
        self._head = head
        self._temperature = temperature
        self._replay = replay
        if head == "score" and isinstance(options, TrainOptions):
            model = with_score_head(model)
        check_adapter_layout(model, self._options)
        if model.quantize:
            self._options = dataclasses.replace(self._options, shard_size=1)
        if not distributed:
            self._options.check_ranks(1)
        self._ranks = Ranks.join(self._options) if distributed else Ranks()
        make = megatron.open_backend if self._options.backend == "megatron" else FsdpBackend
        self.backend: Backend = make(model, self._options, self.device, head, self._ranks)
        self.backend.merges = merges
        self.to(torch.device("cpu"), model=self._options.offload_model, optimizer=False)

    @torch.no_grad()
    def infer(self, batch: DataProto, outputs: Collection[str], top_k: int = 0) -> DataProto:
        """The named outputs as token fields, zero outside `loss_mask`; `score` is a row field.

        With `top_k` it adds the likeliest ids and their log-probs: `topk_ids` and `topk_logp`, `[tokens, k]`.
        """
        self._check([*outputs, "topk_logp"] if top_k else outputs, has_ids=top_k > 0)
        if self._head == "score":
            return self._score(batch)
        size = len(batch.flat("tokens"))
        scored = batch.select("tokens", "loss_mask")
        scored.set_flat("place", torch.arange(size))
        scored = scored.where("loss_mask")
        results = {name: torch.zeros(size, device=self.device) for name in outputs}
        if top_k:
            results["topk_logp"] = torch.zeros(size, top_k, device=self.device)
            results["topk_ids"] = torch.zeros(size, top_k, dtype=torch.int32, device=self.device)

        def finish(micro: MicroBatch, hidden: Tensor) -> None:
            part = scored[micro.rows].to(self.device)
            for name, found in self._outputs(micro, hidden, part, results.keys(), top_k).items():
                results[name][part.flat("place")] = found.to(results[name].dtype)

        with self._on_device():
            self._run(self._rows(batch), finish)
        return DataProto(
            batch.offsets, {name: self.backend.spread(results[name]).cpu() for name in sorted(results)}
        )

    @torch.enable_grad()
    def update(self, batch: DataProto, loss: Loss, lr: float | None = None) -> Metrics:
        """One step, by default at the peak rate. Returns `loss`, its metrics, and the optimizer's."""
        optimizer, balance = self.backend.optimizer, self.backend.balance
        if optimizer is None or not isinstance(self._options, TrainOptions):
            raise ValueError("this engine has no optimizer: give it TrainOptions")
        rows = self._rows(batch)
        all_rows = sum(self._from_each_share(len(rows))) if balance else 0

        def begin() -> None:
            optimizer.discard_gradient()
            if balance:
                balance.begin(all_rows)

        with self._on_device():
            self.place_optimizer()
            metrics = self._measure(batch, rows, loss, begin)
            stepped = optimizer.step(self._options.lr if lr is None else lr)
        return metrics | stepped | (balance.metrics(self._ranks.world) if balance else {})

    @torch.no_grad()
    def evaluate(self, batch: DataProto, loss: Loss) -> Metrics:
        """`loss` and its metrics as `update` reports them, with no gradient and no step."""
        with self._on_device():
            return self._measure(batch, self._rows(batch), loss)

    def place_optimizer(self) -> None:
        """Takes the optimizer's memory now, so that other engines on the device plan around it."""
        self.backend.memory.place_optimizer()

    def manifest(self, transport: Transport) -> Weights:
        """What `send` will send. One rank may ask by itself."""
        return Weights(
            {name: tuple(value.shape) for name, value in self.backend.weights().items()}, transport
        )

    def send(self, weights: Weights | None) -> None:
        """Sends the current weights, while a sampler's `load` receives them. None only helps other ranks."""
        self.backend.send(weights.transport.send if weights else lambda _: None)

    def export(self, path: str | Path) -> None:
        """Writes the language model, with its float32 masters, as a folder for `from_pretrained`."""
        self.backend.export(Path(path))

    def save(self, path: str | Path) -> None:
        """Writes the trained weights and the optimizer's state to a folder or an fsspec URL."""
        self.backend.save(path)

    def save_in_background(self, path: str | Path) -> Future[None]:
        """`save`, from a copy on the host while training goes on; with no room for one, before returning."""
        return self.backend.save_in_background(path)

    def load(self, path: str | Path, *, optimizer: bool = True) -> None:
        """Takes the weights that `save` wrote, and with `optimizer` that state too."""
        self.backend.load(path, optimizer=optimizer)

    def to(self, device: torch.device, *, model: bool = True, optimizer: bool = True) -> None:
        """Parks the model or the optimizer's state elsewhere. Move them back to `self.device` to compute."""
        self.backend.to(device, model=model, optimizer=optimizer)

    def _check(self, outputs: Collection[str], *, has_ids: bool) -> None:
        if unknown := set(outputs) - set(_OUTPUTS[self._head]):
            raise ValueError(f"a {self._head} head gives {_OUTPUTS[self._head]}, not {sorted(unknown)}")
        if "topk_logp" in outputs and not has_ids:
            raise ValueError("topk_logp needs a positive top_k in `infer`, and the field topk_ids in a loss")

    def _rows(self, batch: DataProto) -> list[Row]:
        if self._head == "score":
            return rows_to_score(batch, self.backend.config, packed=self.backend.packs)
        return rows_with_loss(batch, replay=self._replay)

    def _measure(
        self, batch: DataProto, rows: list[Row], loss: Loss, begin: Callable[[], None] = lambda: None
    ) -> Metrics:
        """The loss and its metrics over all ranks. Where gradients are enabled, it also adds them up."""
        self._check(loss.outputs, has_ids="topk_ids" in loss.fields)
        if loss.unit < 1 or len(batch) % loss.unit:
            raise ValueError(f"the loss takes {loss.unit} rows at a time, and the batch has {len(batch)}")
        scored, unit = batch.select("tokens", "loss_mask", *loss.fields).where("loss_mask"), loss.unit
        tokens = sum(self._from_each_share(len(scored.flat("tokens"))))
        totals: dict[str, Tensor] = {}

        def call(part: DataProto, outputs: Mapping[str, Tensor]) -> Tensor:
            found = {name: outputs[name] for name in loss.outputs}
            fields = (None, found) if self._head == "score" else (found, None)  # of tokens, and of rows
            part.update(DataProto(part.offsets, *fields))
            inputs = part.as_padded()
            mask, (value, metrics) = inputs["mask"], loss.function(inputs)
            for name, metric in {"loss": value, **metrics}.items():
                share = metric.detach().where(mask, 0).sum() / tokens if metric.dim() else metric.detach()
                totals[name] = totals.get(name, 0) + share
            return value

        def finish(micro: MicroBatch, hidden: Tensor) -> Tensor:
            part = scored[micro.whole_rows()]
            offsets, part = part.offsets.tolist(), part.to(self.device)
            if self._head == "score":
                return call(part, {"score": self._row_scores(micro, hidden)})
            if self._head == "value" or micro.held is not None:  # the loss needs whole rows
                return call(part, self._outputs(micro, hidden, part, loss.outputs))
            return head_loss(
                hidden,
                self.backend.network.head(self._temperature),
                _ids(part),
                lambda start, end, stats: call(part[start * unit : end * unit], _named(stats)),
                offsets[::unit],
                sum_squares="sum_prob_squared" in loss.outputs,
            )

        def begin_afresh() -> None:
            totals.clear()
            begin()

        self._run(rows, finish, begin_afresh, unit)
        metrics: Metrics = {}
        for share in self._from_each_share({name: float(total) for name, total in totals.items()}):
            metrics |= {name: metrics.get(name, 0.0) + value for name, value in share.items()}
        return metrics

    def _score(self, batch: DataProto) -> DataProto:
        scores = torch.zeros(len(batch), self.backend.config.num_labels, device=self.device)

        def finish(micro: MicroBatch, logits: Tensor) -> None:
            scores[micro.rows] = self._row_scores(micro, logits)

        with self._on_device():
            self._run(self._rows(batch), finish)
        return DataProto(batch.offsets, row_fields={"score": self.backend.spread(scores).cpu()})

    def _row_scores(self, micro: MicroBatch, logits: Tensor) -> Tensor:
        return self._joined(micro, logits.float())[[end - 1 for end in itertools.accumulate(micro.lengths)]]

    def _outputs(
        self, micro: MicroBatch, hidden: Tensor, part: DataProto, names: Collection[str], top_k: int = 0
    ) -> dict[str, Tensor]:
        """The head's outputs for all tokens of `part`, also those that other ranks hold."""
        network = self.backend.network
        if network.value_head is not None:
            found = {"value": network.value_head(hidden.float()).squeeze(-1)}
        else:
            ids, head = _ids(part), network.head(self._temperature)
            own = ids if micro.held is None else ids[micro.held]
            found = _named(
                token_stats(hidden, head, own, top_k=top_k, sum_squares="sum_prob_squared" in names)
            )
        return {name: self._joined(micro, found[name]) for name in sorted(names)}

    def _joined(self, micro: MicroBatch, values: Tensor) -> Tensor:
        if (ulysses := self.backend.ulysses) is None or micro.held is None:
            return values
        return ulysses.join(values, micro.held, sum(micro.lengths))

    def _from_each_share(self, value: T) -> list[T]:
        """The values of all ranks, but of ranks that are given the same rows only that of the last."""
        values = self._ranks.world.gather(value)
        return list(dict(zip(self._options.shares(len(values)), values, strict=True)).values())

    @contextlib.contextmanager
    def _on_device(self) -> Iterator[None]:
        self.to(self.device, model=self._options.offload_model, optimizer=False)
        try:
            yield
        finally:
            self.to(torch.device("cpu"), model=self._options.offload_model, optimizer=False)

    def _run(
        self, rows: list[Row], finish: Finish, begin: Callable[[], None] = lambda: None, unit: int = 1
    ) -> None:
        """Passes all the rows through the model. Out of memory, it begins again on a smaller plan."""
        memory, slices = self.backend.memory, self._options.slices
        prompt = max((int(row.sources[0]) for row in rows), default=0) if self.backend.packs else 0
        lay_out = pack if self.backend.packs else pad
        alone = self._head == "score" and not self.backend.packs and not self.backend.network.takes_padding
        if alone and unit > 1:
            raise UserError("model.path: padding changes this model's scores, so it cannot compare rows.")
        while True:
            begin()
            budget = 1 if alone else slices * memory.token_budget(prompt // slices)
            if (reason := self.backend.run(lay_out(rows, budget, self.device, unit), finish)) is None:
                return
            if not memory.shrink():
                raise UserError(
                    f"One row does not fit in the memory of {self.device}. Lower rollout.max_tokens, "
                    "rollout.cache_tokens or data.max_prompt_tokens, and leave recompute and "
                    f"offload_optimizer at null.\n{reason}"
                )


def _ids(part: DataProto) -> Tensor:
    """`[tokens, 1 + k]`: the ids whose log-probs are wanted."""
    tokens = part.flat("tokens").long()[:, None]
    return torch.cat([tokens, part.flat("topk_ids")], 1) if "topk_ids" in part else tokens


def _named(stats: TokenStats) -> dict[str, Any]:
    return {
        "logp": stats.logp[:, 0],
        "entropy": stats.entropy,
        "sum_prob_squared": stats.sum_squares,
        "topk_ids": stats.top_ids,
        "topk_logp": stats.logp[:, 1:] if stats.top_logp is None else stats.top_logp,
    }
