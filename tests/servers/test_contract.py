"""What every sampler must do, asked of the native one and of the real servers, each started once."""

import asyncio
import collections
import json
import random
import re
import urllib.request

import pytest
import tiny_models
from serving import CONTEXT, ENDS, assert_from, listening, plain_logp, serve, started, under_way, weights

from treadle.protocol import Request, SamplerLost, Sampling, UserError

ENDLESS = Sampling(max_tokens=CONTEXT, top_k=5)


@pytest.fixture(scope="module", params=["native", "vllm", "sglang"])
def served(request, tmp_path_factory):
    with serve(tmp_path_factory.mktemp("logs"), **started(request.param, sleep=True)) as served:
        served.at_start = [(ask, *served.generate([ask])) for ask in requests(2)]
        yield served


@pytest.fixture
def url(served):
    if served.backend == "native":
        pytest.skip("it is no server")
    return served.sampler.replicas[0].url


@pytest.fixture
def by_url(served, url):
    return {"backend": served.backend, "urls": (url,), "start_timeout": 20}


@pytest.fixture(autouse=True)
def _several_buckets(monkeypatch):
    monkeypatch.setattr("treadle.rollout.servers.transports.BUCKET_BYTES", 6000)


def prompt(length, seed=0):
    """It holds the pad id and an end id."""
    return [5, 0, 1, *random.Random(seed).choices(range(4, 50), k=length - 3)]


def requests(count, **sampling):
    return [
        Request(prompt(4 + 20 * (i % 3), i % 3), Sampling(**{"max_tokens": 12} | sampling), i)
        for i in range(count)
    ]


def test_it_starts_with_the_weights_of_the_folder(served):
    for request, completion in served.at_start:
        assert_from(weights(0), request, completion)
        assert set(completion.versions) == {0}


def test_greedy_ids_and_log_probs_are_those_of_transformers(served):
    model, asked = served.use(weights(0)), requests(3, temperature=0)
    for request, completion in zip(asked, served.generate(asked), strict=True):
        assert completion.tokens == plain_logp(model, request, completion).argmax(-1).tolist()
        assert_from(model, request, completion)


def test_log_probs_are_after_temperature_and_before_top_p_and_top_k_alone_or_mixed(served):
    model = served.use(weights(0))
    kinds = [
        requests(6, temperature=0.6, top_p=0.8),
        requests(3, temperature=1.5, top_k=3),
        requests(3, temperature=0.6, top_k=1),
        requests(3, temperature=0),
        requests(3),
    ]
    for asked in [*kinds, [request for kind in kinds for request in kind]]:
        for request, completion in zip(asked, served.generate(asked), strict=True):
            assert_from(model, request, completion)
            probs = plain_logp(model, request, completion).exp()
            likelier = probs > probs[range(len(probs)), completion.tokens, None]
            assert likelier.sum(1).max() < (request.sampling.top_k or 99)
            assert (probs * likelier).sum(1).max() < request.sampling.top_p + 1e-4


@pytest.mark.parametrize("seeds", [range(16), [None] * 16])
def test_the_samples_of_a_group_differ(served, seeds):
    served.use(weights(0, ends=False))
    group = served.generate([Request([5, 6], Sampling(max_tokens=16, top_k=10), seed) for seed in seeds])
    assert len({tuple(completion.tokens) for completion in group}) == 16


def test_every_end_id_stops_a_response_and_is_kept(served):
    served.use(weights(0))
    completions = served.generate(requests(100, max_tokens=20, temperature=2.0))
    ends = collections.Counter(
        c.tokens[-1] if c.stop_reason == "stop" else len(c.tokens) for c in completions
    )
    assert ends.keys() == {*ENDS, 20}
    assert not any(set(ENDS) & set(c.tokens[:-1]) for c in completions)
    assert all(c.stop_reason == "stop" for c in completions if c.tokens[-1] in ENDS)


def test_a_stop_string_ends_a_response_across_tokens_but_not_from_the_prompt(served):
    served.use(weights(1, ends=False))
    decode, tokens = tiny_models.tokenizer().decode, prompt(9)
    (free,) = served.generate([Request(tokens, Sampling(max_tokens=40, temperature=0))])
    stop, across = decode(free.tokens[4:7]), decode(tokens[-3:] + free.tokens[:1])
    length = next(n for n in range(40) if stop in decode(free.tokens[:n]))
    (stopped,) = served.generate(
        [Request(tokens, Sampling(max_tokens=40, temperature=0, stop=(across, stop)))]
    )
    assert (stopped.tokens, stopped.stop_reason) == (free.tokens[:length], "stop")


def test_a_response_ends_where_the_context_does_and_bad_prompts_are_refused(served):
    model, request = served.use(weights(0, ends=False)), Request(prompt(CONTEXT - 3), ENDLESS)
    with pytest.raises(UserError, match="context"):
        served.generate([Request(prompt(CONTEXT))])
    with pytest.raises(ValueError, match="from 0 to 50"):
        served.generate([Request([5, 999])])
    (completion,) = served.generate([request])
    assert (len(completion.tokens), completion.stop_reason) == (3, "length")
    assert_from(model, request, completion)


def test_abort_of_eight_running_requests_gives_their_ids_and_partial_output(served):
    model = served.use(weights(0, ends=False))
    asked = [Request(prompt(8, i), ENDLESS, i, id="1" * (i + 1)) for i in range(9)]  # each id starts the next

    async def run():
        tasks = await under_way(served, asked)
        assert await served.sampler.abort("1") == ["1"]
        assert await served.sampler.abort("1") == await served.sampler.abort("unknown") == []
        assert await served.sampler.abort() == [request.id for request in asked[1:]]
        return await asyncio.gather(*tasks)

    for request, completion in zip(asked, served.run(run()), strict=True):
        assert completion.stop_reason == "aborted"
        assert 0 < len(completion.tokens) == len(completion.versions) < CONTEXT - 8
        assert_from(model, request, completion)


def test_a_request_can_be_aborted_or_cancelled_as_soon_as_it_is_made(served):
    model = served.use(weights(0, ends=False))

    async def run():
        tasks = [asyncio.create_task(served.sampler.generate(Request([5], ENDLESS, id=c))) for c in "abc"]
        await asyncio.sleep(0)
        assert await served.sampler.abort("a") == ["a"]
        tasks[1].cancel()
        await asyncio.wait(tasks[:2])
        assert await served.sampler.abort() == ["c"]
        assert [(await tasks[i]).stop_reason for i in (0, 2)] == ["aborted"] * 2

    served.run(run())
    (request,) = requests(1)
    assert_from(model, request, *served.generate([request]))


def test_new_weights_show_at_once_on_a_long_cached_prompt_and_in_the_tied_head(served):
    request = Request(prompt(1000), Sampling(max_tokens=4))
    for seed in (0, 1, 0):
        model = served.use(weights(seed))
        assert "lm_head.weight" not in dict(model.named_parameters())
        for _ in range(2):
            (completion,) = served.generate([request])
            assert_from(model, request, completion)
            assert set(completion.versions) == {served.version}


def test_running_requests_go_on_under_new_weights_with_each_tokens_version(served):
    old, new = served.use(weights(0, ends=False)), weights(1, ends=False)
    asked = [Request(prompt(100), ENDLESS, seed) for seed in range(3)]

    async def run():
        tasks = await under_way(served, asked)
        await served.load(new)
        await under_way(served, [])
        await served.sampler.abort()
        return await asyncio.gather(*tasks)

    for request, completion in zip(asked, served.run(run()), strict=True):
        before = completion.versions.count(served.version - 1)
        assert before
        assert set(completion.versions[before:]) == {served.version}
        assert_from(old, request, completion, slice(before))
        assert_from(new, request, completion, slice(before, None))


def test_requests_wait_while_it_sleeps_and_weights_load_before_the_cache_wakes(served):
    old, new = served.use(weights(0)), weights(1)
    request, unwanted = requests(2)

    async def run():
        await served.sampler.sleep()
        await served.sampler.wake(cache=True)
        assert_from(old, request, await served.sampler.generate(request))
        await served.sampler.sleep()
        waiting, aborted = (asyncio.create_task(served.sampler.generate(r)) for r in (request, unwanted))
        await served.sampler.wake(cache=False)
        await served.load(new)
        assert await served.sampler.abort(unwanted.id) == [unwanted.id]
        assert (await aborted).tokens == []
        assert not waiting.done()
        await served.sampler.wake(cache=True)
        return await waiting

    assert_from(new, request, served.run(run()))


def test_500_concurrent_requests_each_get_their_own_answer(served):
    model = served.use(weights(0))
    asked = [Request(prompt(4 + i % 9, i), Sampling(max_tokens=1 + i % 4), i) for i in range(500)]
    for request, completion in zip(asked, served.generate(asked), strict=True):
        assert len(completion.tokens) == request.sampling.max_tokens or completion.tokens[-1] in ENDS
        assert_from(model, request, completion)


def test_a_server_listens_only_on_loopback(served, url):
    served.use(weights(0), near=False)
    assert int(url.rpartition(":")[2]) in {address.port for address in listening()}
    assert {address.ip for address in listening()} == {"127.0.0.1"}


def test_abort_of_all_empties_the_prefix_cache_unless_the_caller_declines(served, url):
    def reused():
        """The tokens of a long prompt that the server says it took from its cache."""
        if served.backend == "sglang":
            body = json.dumps({"input_ids": prompt(200, 7), "sampling_params": {"max_new_tokens": 1}})
            ask = urllib.request.Request(
                f"{url}/generate", body.encode(), {"Content-Type": "application/json"}
            )
            return json.load(urllib.request.urlopen(ask))["meta_info"]["cached_tokens"]
        before = hits()
        served.generate([Request(prompt(200, 7), Sampling(max_tokens=3))])
        return hits() - before

    def hits():
        metrics = urllib.request.urlopen(f"{url}/metrics").read().decode()
        return float(re.search(r"(?m)^vllm:prefix_cache_hits_total\S* (\S+)", metrics)[1])

    reused()
    served.run(served.sampler.abort(reset_cache=False))
    assert reused() > 150
    served.run(served.sampler.abort())
    assert reused() == 0


@pytest.mark.parametrize("transport", ["broadcast", "ipc", "disk"])
def test_each_transport_reaches_a_server_by_its_url(by_url, transport, tmp_path):
    folder = tmp_path if transport == "disk" else None
    with serve(tmp_path, **by_url, transport=transport, weights_dir=folder) as found:
        for seed, request in enumerate(requests(3)):
            assert found.run(found.load(weights(seed % 2))).way == transport
            assert_from(weights(seed % 2), request, *found.generate([request]))
        assert len(list(tmp_path.iterdir())) == (transport == "disk")
    assert not list(tmp_path.iterdir())


def test_an_update_that_fails_halfway_serves_nothing_and_leaves_the_server_usable(by_url, tmp_path):
    def failing():
        yield from list(weights(1).named_parameters())[:7]
        raise MemoryError

    (request,) = requests(1)
    with serve(tmp_path, **by_url) as found:
        with pytest.raises(MemoryError):
            found.use(weights(1), tensors=failing())
        with pytest.raises(SamplerLost, match="update"):
            found.generate([request])
    with serve(tmp_path, **by_url) as found:
        assert_from(found.use(weights(0)), request, *found.generate([request]))


@pytest.mark.parametrize("staleness", [0, 2])
def test_ppo_trains_on_a_server_by_its_url(served, url, train, staleness):
    served.use(weights(1))  # not those that the run starts from
    steps = train(
        *(f"rollout.backend={served.backend}", f"rollout.urls={url}", f"rollout.max_staleness={staleness}"),
        *(
            "rollout.temperature=0.6",
            "rollout.top_p=0.8",
            "run.steps=4",
            f"actor.lr={1e-5 if staleness else 1e-2}",
        ),
    )
    assert [step["step"] for step in steps] == [1, 2, 3, 4]
    assert all(step["actor/grad_norm"] > 0 for step in steps)
    assert max(step["training/rollout_probs_diff_mean"] for step in steps) < (1e-3 if staleness else 1e-5)
