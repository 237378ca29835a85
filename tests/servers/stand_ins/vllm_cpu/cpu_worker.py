"""vLLM's CPU worker, with torch in place of the compiled operators that its CUDA wheel lacks."""

from types import SimpleNamespace

import numpy as np
import torch
import torch.nn.functional as F
from vllm import _custom_ops as ops
from vllm.distributed.aux_output_connector.worker import get_aux_output_connector
from vllm.model_executor.layers.fused_moe.experts.cpu_moe import CPUUnquantizedExperts
from vllm.v1.sample.ops.topk_topp_sampler import TopKTopPSampler
from vllm.v1.worker.cpu_worker import CPUWorker


def slot_mapping(starts, positions, block_table, slots, block_size):
    rows = torch.repeat_interleave(starts.diff().long())
    positions = positions[: len(rows)]
    slots[: len(rows)] = block_table[rows, positions // block_size] * block_size + positions % block_size


def write_cache(key, value, key_cache, value_cache, slots, *_, **__):
    """A cache is `[blocks, heads, block size, width]`."""
    size = key_cache.shape[2]
    for cache, new in ((key_cache, key), (value_cache, value)):
        cache[slots // size, :, slots % size] = new[: len(slots)].view(len(slots), cache.shape[1], -1)


def attend(query, key_cache, value_cache, output, query_start_loc, seq_lens, scale, block_table, **_):
    starts = query_start_loc.tolist()
    for row, length in enumerate(seq_lens.tolist()):
        start, end = starts[row : row + 2]
        blocks = block_table[row, : -(-length // key_cache.shape[2])]
        key, value = (c[blocks].transpose(0, 1).flatten(1, 2)[:, :length] for c in (key_cache, value_cache))
        mask = torch.ones(end - start, length, dtype=torch.bool).tril(length - (end - start))
        output[start:end] = F.scaled_dot_product_attention(
            query[start:end].transpose(0, 1), key, value, mask, scale=scale, enable_gqa=True
        ).transpose(0, 1)


def experts(out, hidden, w13, w2, w13_bias, w2_bias, weights, ids, *_):
    gate, up = torch.einsum("th,tkih->tki", hidden, w13[ids]).chunk(2, -1)
    out.copy_(torch.einsum("tki,tkhi,tk->th", F.silu(gate) * up, w2[ids], weights))


CPUUnquantizedExperts.process_weights_after_loading = lambda self, layer: None  # pads and packs for C++
CPUUnquantizedExperts._use_zentorch = False
torch.ops._C.cpu_fused_moe = experts
torch.ops._C.init_cpu_memory_env = lambda nodes: None
torch.ops._C.greedy_argmax = lambda logits: logits.argmax(-1)
torch.ops._C.compute_slot_mapping_kernel_impl = slot_mapping
ops.cpu_attn_get_scheduler_metadata = lambda **_: None
ops.cpu_attn_reshape_and_cache = write_cache
ops.cpu_attention_with_kv_cache = attend
TopKTopPSampler.forward_cpu = TopKTopPSampler.forward_native


class Worker(CPUWorker):
    """It calls vLLM's keeper of routes as the second model runner does, which needs Triton."""

    keeper = None

    def initialize_from_config(self, kv_cache_config):
        super().initialize_from_config(kv_cache_config)
        if self.vllm_config.aux_output_config.enabled:
            self.keeper = get_aux_output_connector(self.get_model(), self.vllm_config, kv_cache_config)

    def execute_model(self, scheduler_output):
        if self.keeper:
            self.keeper.begin_step(scheduler_output.aux_output_connector_metadata)
        return super().execute_model(scheduler_output)

    def sample_tokens(self, grammar_output):
        output = super().sample_tokens(grammar_output)
        if not self.keeper:
            return output
        batch = SimpleNamespace(
            req_ids=output.req_ids,
            query_start_loc_np=self.model_runner.query_start_loc.np,
            num_computed_tokens_np=self.model_runner.input_batch.num_computed_tokens_cpu[
                : len(output.req_ids)
            ],
        )
        if pending := self.keeper.prepare_output(batch):
            sampled = np.array([*map(len, output.sampled_token_ids)])
            pending.enqueue_cpu_copy(sampled, np.zeros_like(sampled))
            output.aux_output_connector_output = pending.process_output()
        return output
