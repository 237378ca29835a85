"""Replayed decode steps. The stand-in for a CUDA graph, like one, sees only the memory that it first saw."""

import asyncio

import pytest
import tiny_models
from test_native import assert_logp_is_plain, generate, load, make_requests, make_sampler

from treadle.kernels import native, record
from treadle.rollout.native import graphs, paged


def capture_as_on_cuda(monkeypatch, capture):
    monkeypatch.setattr(paged, "CpuGraphs", graphs.DecodeGraphs)
    monkeypatch.setattr(graphs.DecodeGraphs, "_new_capture", lambda *_: capture)


@pytest.fixture
def replays(monkeypatch):
    """The size of the graph, and the rows, of each step that the CPU replays."""
    found = []

    def counting(step):
        result, replay = record(step)
        return result, replay and (lambda rows: found.append((len(result), rows)) or replay(rows))

    monkeypatch.setattr(graphs, "record", counting)
    return found


@pytest.mark.parametrize("dtype", ["float32", "bfloat16"])
@pytest.mark.parametrize("family", ["llama", "qwen3", "gemma2", "gpt2", "qwen3_moe"])
def test_the_cpus_replays_give_the_very_same_completions(family, dtype, replays, monkeypatch):
    requests = [*make_requests(2, max_tokens=30), *make_requests(5, max_tokens=15)[2:]]
    replayed = generate(make_sampler(family, dtype=dtype, endless=True), requests)
    if family in ("llama", "qwen3", "gemma2") and native.extension():  # the others may read values in Python
        assert replays == [(8, 5)] * 12 + [(8, 2)] * 15
    monkeypatch.setattr(graphs, "_CPU_ROWS", 0)
    assert generate(make_sampler(family, dtype=dtype, endless=True), requests) == replayed


@pytest.mark.skipif(native.extension() is None, reason="the extension is not built")
def test_a_graph_serves_until_most_of_its_rows_have_ended(replays):
    requests = [make_requests(20, max_tokens=6 + row)[row] for row in range(20)]
    model = tiny_models.plain(tiny_models.folder("llama"))
    for request, completion in zip(requests, generate(make_sampler(endless=True), requests), strict=True):
        assert_logp_is_plain(model, request, completion)
    assert replays == [*[(24, 20)] * 2, *((24, rows) for rows in range(20, 5, -1)), (8, 2), (8, 1)]


def test_replays_follow_new_weights(replays):
    sampler, requests = make_sampler(endless=True), make_requests(3)
    generate(sampler, requests)
    model = tiny_models.plain(tiny_models.folder("llama"))
    for parameter in model.parameters():
        parameter.data *= 1.5
    asyncio.run(load(sampler, model, 1))
    replays.clear()
    for request, completion in zip(requests, generate(sampler, requests), strict=True):
        assert_logp_is_plain(model, request, completion)
    assert replays or native.extension() is None


def test_buckets_waste_little_and_are_few():
    sizes = [graphs.bucket(rows) for rows in range(1, 257)]
    assert all(rows <= size < rows + max(min(rows, 32), 1) for rows, size in enumerate(sizes, 1))
    assert len(set(sizes)) == 13


@pytest.mark.parametrize("family", ["llama", "gemma2"])
@pytest.mark.parametrize(("first_keys", "cache_tokens"), [(2**16, None), (1, None), (2**16, 150)])
def test_replayed_steps_give_the_same_completions(family, first_keys, cache_tokens, monkeypatch):
    requests = make_requests(37, max_tokens=40, temperature=3.0)
    expected = generate(make_sampler(family), requests)
    captured, replays = [], []

    def capture(step):
        keys, output = step.func.__self__._keys, step()
        captured.append(len(output))

        def replay(rows):
            assert step.func.__self__._keys is keys
            replays.append(len(output))
            return output.copy_(step())[:rows]

        return output, replay

    capture_as_on_cuda(monkeypatch, capture)
    monkeypatch.setattr(graphs, "_FIRST_KEYS", first_keys)
    actual = generate(make_sampler(family, cache_tokens=cache_tokens), requests)
    assert [done.tokens for done in actual] == [done.tokens for done in expected]
    assert [done.logp for done in actual] == [pytest.approx(done.logp, abs=1e-4) for done in expected]
    assert len(replays) > 3 * len(captured) > 3
    assert first_keys == 1 or len(captured) == len(set(captured))


def test_a_model_that_cannot_be_captured_is_tried_once_and_decodes_anyway(monkeypatch):
    expected, tries = generate(make_sampler(), make_requests()), []
    capture_as_on_cuda(monkeypatch, lambda step: (step(), tries.append(step)))
    sampler = make_sampler()
    assert generate(sampler, make_requests()) == expected
    asyncio.run(load(sampler, tiny_models.plain(tiny_models.folder("llama")), 0))
    generate(sampler, make_requests())
    assert len(tries) == 1
