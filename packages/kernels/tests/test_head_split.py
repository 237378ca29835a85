"""A vocabulary split unevenly across two processes gives what the whole one does."""

import dataclasses
import datetime

import torch
import torch.distributed as dist
import torch.multiprocessing as mp
from head_reference import assert_same_gradients, inputs, objective, plain_stats, problem

from treadle.kernels.head import VocabSplit, chunk, head_loss, token_stats

VOCAB = 101


def compare(ids_here: slice, offsets: list[int], **options) -> None:
    hidden, whole, ids = problem(offsets[-1], VOCAB, k=6, **options)
    ids[:, 1] = ids[:, 0]
    part = dataclasses.replace(
        whole,
        weight=None if whole.weight is None else whole.weight[ids_here],
        bias=None if whole.bias is None else whole.bias[ids_here],
        split=VocabSplit(dist.group.WORLD, ids_here.start, VOCAB),
    )
    local = hidden[:, ids_here] if whole.weight is None else hidden
    stats = token_stats(local, part, ids, top_k=5, sum_squares=True)
    fused = head_loss(
        local, part, ids, lambda first, _, s: objective(s, offsets[first]), offsets, top_k=5, sum_squares=True
    )
    plain = objective(plain_stats(hidden, whole, ids, stats.top_ids))
    expected = list(torch.autograd.grad(plain, inputs(hidden, whole)))
    expected = [expected[0][:, ids_here] if whole.weight is None else expected[0]] + [
        grad[ids_here] for grad in expected[1:]
    ]
    for value in (objective(stats), fused):
        torch.testing.assert_close(value.double(), plain, rtol=1e-4, atol=1e-4)
        assert_same_gradients(torch.autograd.grad(value, inputs(local, part)), expected)


def run_rank(rank: int, store: str) -> None:
    timeout = datetime.timedelta(seconds=120)
    dist.init_process_group("gloo", f"file://{store}", timeout, world_size=2, rank=rank)
    chunk.CPU_CHUNK_BYTES, chunk.CPU_TILE = 4 * VOCAB * 2, 37
    for cut in (50, 3):  # the second leaves a rank with fewer ids than top_k
        ids_here = [slice(0, cut), slice(cut, VOCAB)][rank]
        compare(ids_here, [0, 2, 3, 12], bias=True, softcap=5.0, temperature=0.7)
        compare(ids_here, [0, 2, 12], dtype=torch.bfloat16)
        compare(ids_here, [0, 5], weight=False)
        compare(ids_here, [0, 0])
    dist.destroy_process_group()


def test_two_ranks_match_the_whole_vocabulary(tmp_path, monkeypatch):
    monkeypatch.setenv("GLOO_SOCKET_IFNAME", "lo")
    monkeypatch.setenv("OMP_NUM_THREADS", "1")
    mp.spawn(run_rank, (str(tmp_path / "store"),), nprocs=2)
