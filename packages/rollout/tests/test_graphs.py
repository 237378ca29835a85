"""The logic around CUDA graphs. The stand-in, like a graph, sees only the memory that it first saw."""

import pytest
from test_native import generate, make_requests, make_sampler

from treadle.rollout.native import graphs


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

        def replay():
            assert step.func.__self__._keys is keys
            replays.append(len(output))
            return output.copy_(step())

        return replay

    monkeypatch.setattr(graphs, "capture_for", lambda _: capture)
    monkeypatch.setattr(graphs, "_FIRST_KEYS", first_keys)
    actual = generate(make_sampler(family, cache_tokens=cache_tokens), requests)
    assert [done.tokens for done in actual] == [done.tokens for done in expected]
    assert [done.logp for done in actual] == [pytest.approx(done.logp, abs=1e-4) for done in expected]
    assert len(replays) > 3 * len(captured) > 3
    assert first_keys == 1 or len(captured) == len(set(captured))


def test_a_model_that_cannot_be_captured_is_tried_once_and_decodes_anyway(monkeypatch):
    expected, tries = generate(make_sampler(), make_requests()), []
    monkeypatch.setattr(graphs, "capture_for", lambda _: tries.append)
    assert generate(make_sampler(), make_requests()) == expected
    assert len(tries) == 1
