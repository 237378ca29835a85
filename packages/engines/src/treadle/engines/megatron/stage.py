"""One rank's part of the model."""

import functools
from typing import Any

import torch
import torch.distributed as dist
import transformers
from megatron.core import tensor_parallel
from megatron.core.enums import ModelType
from megatron.core.transformer import TransformerConfig
from megatron.core.transformer.moe.moe_utils import MoEAuxLossAutoScaler
from megatron.core.transformer.transformer_block import TransformerBlock, TransformerBlockSubmodules
from torch import Tensor, nn

from treadle.engines import models
from treadle.engines.experts import Balance
from treadle.engines.megatron.layers import Pass, layer_spec, parts
from treadle.engines.network import HeadKind
from treadle.engines.packing import MicroBatch
from treadle.kernels import Head, VocabSplit


class Stage(nn.Module):
    """Some layers. The first stage also has the embeddings and any vision tower, and the last the head.

    Args:
        layers: the numbers of this stage's, from 0.
    """

    model_type = ModelType.encoder_or_decoder  # Megatron's schedules read it, and `config`
    rotary: nn.Module  # transformers' own, once that has read the model

    def __init__(
        self,
        config: TransformerConfig,
        groups: Any,
        model: models.ModelOptions,
        layers: range,
        head: HeadKind,
    ) -> None:
        super().__init__()
        self.config, self.groups, self.layers = config, groups, layers
        self.first, self.last = groups.pp.rank() == 0, groups.pp.rank() == groups.pp.size() - 1
        whole = models.load_config(model, classifier=head == "score")
        text, self.sees = whole.get_text_config(), models.takes_images(whole)
        self.tower = _tower(model, config.params_dtype) if self.sees and self.first else None
        self.tied = whole.tie_word_embeddings and head == "logp"
        self.vocabulary, self._padding_id = text.vocab_size, getattr(text, "pad_token_id", None)
        self.embedding = self._vocabulary_table() if self.first else None
        self.decoder = TransformerBlock(
            config,
            TransformerBlockSubmodules([layer_spec(config)] * len(layers), layer_norm=parts()[2]),
            pre_process=self.first,
            post_process=self.last,
            pg_collection=groups,
        )
        # Megatron may number the layers by the stage that this rank has in another role's layout.
        for number, layer in zip(layers, self.decoder.layers, strict=True):
            layer.layer_number = number + 1
            if config.num_moe_experts:
                layer.mlp.set_layer_number(number + 1)
        self.output = self.value_head = self.score = None
        if self.last and head == "logp":
            self.output = self.embedding if self.tied and self.first else self._vocabulary_table()
        elif self.last and head == "score":
            self.score = nn.Linear(
                config.hidden_size, whole.num_labels, bias=False, dtype=config.params_dtype
            )
        elif self.last:
            self.value_head = nn.Linear(config.hidden_size, 1)
        # The value head starts at zero, and the vocabulary's padding stays so.
        for parameter in self.parameters():
            nn.init.zeros_(parameter)

    def set_input_tensor(self, received: list[Tensor | None]) -> None:
        self.decoder.set_input_tensor(received[0])

    def forward(self, micro: MicroBatch, balance: Balance | None) -> Tensor:
        """On the last stage `[sources, features or labels]`, and on the others what the next one takes."""
        tokens, group = micro.inputs["input_ids"][0], self.groups.tp
        like = torch.empty(0, dtype=self.config.params_dtype, device=tokens.device)
        cos, sin = self.rotary(like, micro.inputs["position_ids"])
        given = Pass(attend=micro.inputs["attend"], cos=cos[0], sin=sin[0])
        given.routes = None if micro.routes is None else self._own(micro.routes)
        given.routed = {} if balance and micro.rows and torch.is_grad_enabled() else None
        hidden = self._embed(tokens) if self.first else None
        if hidden is not None and (pictures := micro.inputs.get("pictures")) is not None:
            start = group.rank() * len(hidden)
            if own := pictures.between(start, start + len(hidden)):
                given.places, features = own.features(self.tower, hidden.device)
                shown, *given.deeper = features[:, :, None].to(hidden.dtype)
                hidden = hidden.index_copy(0, given.places, shown)
        hidden = self.decoder(hidden, attention_mask=None, packed_seq_params=given)
        if balance and given.routed:
            hidden = self._balanced(hidden, micro, given.routed, balance)
            given.routed = None  # recomputed layers have nothing to add
        if not self.last:
            return hidden
        # The head gives every rank the whole gradient, so the backward pass must not add theirs up.
        hidden = tensor_parallel.gather_from_sequence_parallel_region(
            hidden, tensor_parallel_output_grad=False, group=group
        )
        hidden = hidden[:, 0].index_select(0, micro.sources)
        return hidden if self.score is None else self.score(hidden)

    def head(self, temperature: float) -> Head:
        assert self.output is not None
        weight, first = self.output.weight, self.output.vocab_start_index
        if first + len(weight) > self.vocabulary:
            weight = weight[: self.vocabulary - first]
        split = VocabSplit(self.groups.tp, first, self.vocabulary) if self.groups.tp.size() > 1 else None
        return Head(weight, temperature=temperature, split=split)

    def _padded(self, values: Tensor) -> Tensor:
        """Between the layers' products, the tensor-parallel ranks have equal slices of the tokens."""
        return torch.cat([values, values.new_zeros(-len(values) % self.groups.tp.size(), *values.shape[1:])])

    def _own(self, values: Tensor) -> Tensor:
        return self._padded(values).chunk(self.groups.tp.size())[self.groups.tp.rank()]

    def _embed(self, tokens: Tensor) -> Tensor:
        """`[this rank's tokens, 1, features]`. As in transformers, the padding id gets no gradient."""
        assert self.embedding is not None
        hidden = self.embedding(self._padded(tokens)[None])
        if self._padding_id is None:
            return hidden
        return hidden.where(self._own(tokens)[:, None, None] != self._padding_id, hidden.detach())

    def _balanced(
        self, hidden: Tensor, micro: MicroBatch, routed: dict[int, tuple[Tensor, Tensor]], balance: Balance
    ) -> Tensor:
        """`hidden`, whose backward pass also differentiates this stage's share of the auxiliary loss."""
        owners, lengths = micro.owners()
        mine = micro.sources // len(hidden) == self.groups.tp.rank()
        at, owners = micro.sources[mine] % len(hidden), owners[mine]
        reduce = functools.partial(dist.all_reduce, group=self.groups.tp_cp)
        loss = sum(
            balance.add(layer, probs[at], chosen[at], owners, lengths, reduce)
            for layer, (probs, chosen) in routed.items()
        )
        return MoEAuxLossAutoScaler.apply(hidden, loss).clone() if balance.coefficient else hidden

    def _vocabulary_table(self) -> Any:
        return tensor_parallel.VocabParallelEmbedding(
            self.vocabulary + -self.vocabulary % self.groups.tp.size(),
            self.config.hidden_size,
            init_method=self.config.init_method,
            reduce_scatter_embeddings=True,
            config=self.config,
            tp_group=self.groups.tp,
        )


def _tower(options: models.ModelOptions, dtype: torch.dtype) -> nn.Module:
    """transformers' model, with nothing but what `get_image_features` needs."""
    model = models.empty_model(options).base_model
    del model.language_model
    model.visual = transformers.AutoModel.from_config(model.config.vision_config, dtype=dtype)
    return model.eval().requires_grad_(not options.freeze_vision)
