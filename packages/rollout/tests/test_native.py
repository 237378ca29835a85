import asyncio
import collections
import random

import pytest
import tiny_models
import tiny_vision
import torch
import transformers

from treadle.engines.models import ImageProcessor, ModelOptions
from treadle.protocol import Request, SameProcess, Sampling, UserError, Weights
from treadle.rollout import NativeOptions, NativeSampler
from treadle.rollout.job import Job
from treadle.rollout.native import graphs, recurrence
from treadle.rollout.native.experts import FrozenExperts, frozen_experts

STOPS = {tiny_models.EOS, tiny_models.END_OF_TURN}
BOTH_PATHS = pytest.mark.parametrize("family", ["llama", "qwen3_5_text"])


def make_sampler(family="llama", *, endless=False, dtype="float32", **options):
    model = ModelOptions(path=tiny_models.folder(family), dtype=dtype)
    sampler = NativeSampler(model, NativeOptions(**options), device=torch.device("cpu"))
    if endless:
        sampler._stop_ids = frozenset()
    return sampler


def make_requests(count=12, **sampling):
    """Three prompts of different lengths with a common start, which holds the pad and EOS ids."""
    generator = random.Random(0)
    prompts = [[5, 0, 1, *(generator.randrange(4, 50) for _ in range(length))] for length in (1, 6, 13)]
    sampling = Sampling(**{"max_tokens": 12} | sampling)
    return [Request(prompts[i % 3], sampling, seed=i, id=str(i)) for i in range(count)]


def generate(sampler, requests):
    async def run():
        return await asyncio.gather(*map(sampler.generate, requests))

    return asyncio.run(run())


@torch.no_grad()
def plain_logp(model, request, completion):
    """`[new tokens, vocabulary]`, from one plain pass."""
    logits = model(torch.tensor([[*request.tokens, *completion.tokens]])).logits[
        0, len(request.tokens) - 1 : -1
    ]
    return (logits / (request.sampling.temperature or 1)).log_softmax(-1)


def assert_logp_is_plain(model, request, completion, part=slice(None), atol=1e-4):
    expected = plain_logp(model, request, completion)[range(len(completion.tokens)), completion.tokens]
    torch.testing.assert_close(torch.tensor(completion.logp)[part], expected[part], rtol=0, atol=atol)


async def after_steps(sampler, steps):
    while not sampler._jobs or len(next(iter(sampler._jobs.values()))[0]._logp) < steps:  # noqa: ASYNC110
        await asyncio.sleep(0)


async def load(sampler, model, version):
    tensors = {name: parameter.detach() for name, parameter in model.named_parameters()}
    weights = Weights({name: tuple(tensor.shape) for name, tensor in tensors.items()}, SameProcess())
    weights.transport.send(tensors.items())
    await sampler.load(weights, version)


@pytest.mark.parametrize("family", tiny_models.FAMILIES)
def test_log_probs_and_greedy_tokens_equal_plain_transformers(family):
    model = tiny_models.plain(tiny_models.folder(family))
    drawn, greedy = make_requests(temperature=0.6, top_p=0.8, top_k=5), make_requests(3, temperature=0)
    sampler = make_sampler(family)
    for request, completion in zip(drawn, generate(sampler, drawn), strict=True):
        assert_logp_is_plain(model, request, completion)
    for request, completion in zip(greedy, generate(sampler, greedy), strict=True):
        assert_logp_is_plain(model, request, completion)
        assert completion.tokens == plain_logp(model, request, completion).argmax(-1).tolist()


@pytest.mark.parametrize("overrides", [{}, {"rescale_every": 2}])
def test_a_model_that_changes_its_weights_in_its_first_pass_is_repacked_rightly(overrides):
    path, requests = tiny_models.folder("rwkv"), make_requests(3)
    sampler = NativeSampler(
        ModelOptions(path=path, dtype="float32", overrides=overrides), device=torch.device("cpu")
    )
    for request, completion in zip(requests, generate(sampler, requests), strict=True):
        assert_logp_is_plain(tiny_models.plain(path), request, completion)


@pytest.mark.parametrize("dtype", ["float32", "bfloat16"])
@pytest.mark.parametrize("family", ["qwen3_5_text", "bloom", "mamba"])
def test_models_that_cannot_pack_still_decode_from_a_cache_in_one_batch(family, dtype):
    decoder = make_sampler(family, dtype=dtype)._decoder
    assert decoder._cached
    assert decoder._pads


@pytest.mark.parametrize("dtype", ["float32", "bfloat16"])
def test_a_hybrid_model_decodes_with_our_step_and_a_cache_that_stays_in_place(dtype):
    sampler = make_sampler("qwen3_5_text", dtype=dtype)
    assert "forward" in vars(sampler._model.model.layers[0].linear_attn)
    jobs, places = [Job(request, limit=100) for request in make_requests(3)], []
    for _ in range(4):
        for job, token, logp in sampler._step(jobs, stale=False):
            job.append(token, logp, 0)
        places.append(sampler._decoder._cohorts[0]._cache.layers[1].keys.data_ptr())
    assert len(set(places[1:])) == 1


def test_a_hybrid_model_outgrows_its_cache_while_rows_leave():
    requests = [Request([5, 6, 7][:n], Sampling(max_tokens=70 * n), seed=n) for n in (1, 2, 3)]
    model, sampler = (
        tiny_models.plain(tiny_models.folder("qwen3_5_text")),
        make_sampler("qwen3_5_text", endless=True),
    )
    for request, completion in zip(requests, generate(sampler, requests), strict=True):
        assert_logp_is_plain(model, request, completion)


def test_the_delta_rules_step_equals_that_of_transformers():
    from transformers.models.qwen3_5.modeling_qwen3_5 import torch_recurrent_gated_delta_rule

    torch.manual_seed(0)
    (q, k), v = torch.randn(2, 3, 1, 2, 8), torch.randn(3, 1, 4, 6)
    rest = {"g": -torch.rand(3, 1, 4), "beta": torch.rand(3, 1, 4), "initial_state": torch.randn(3, 4, 8, 6)}
    rest |= {"output_final_state": True, "use_qk_l2norm_in_kernel": True}
    expected = torch_recurrent_gated_delta_rule(q, k, v, **rest)
    output, state = recurrence._step(q, k, v, **rest)
    torch.testing.assert_close((output, state), expected)
    assert state is rest["initial_state"]


def test_a_hybrid_model_keeps_its_own_step_if_ours_gives_other_logits(monkeypatch):
    step = recurrence._step
    monkeypatch.setattr(recurrence, "_step", lambda q, k, v, **rest: step(q, k, -v, **rest))
    sampler = make_sampler("qwen3_5_text")
    assert "forward" not in vars(sampler._model.model.layers[0].linear_attn)
    assert sampler._decoder._cached


@pytest.mark.parametrize("family", ["qwen3_moe", "mixtral", "glm4_moe", "qwen3_5_moe_text"])
def test_repacked_experts_follow_new_weights(family):
    sampler, requests = make_sampler(family), make_requests(6)
    assert any(isinstance(module, FrozenExperts) for module in sampler._model.modules())
    model = tiny_models.plain(tiny_models.folder(family, seed=1))
    asyncio.run(load(sampler, model, 1))
    for request, completion in zip(requests, generate(sampler, requests), strict=True):
        assert_logp_is_plain(model, request, completion)


def test_experts_that_clamp_their_activations_are_not_repacked():
    experts = tiny_models.plain(tiny_models.folder("qwen3_moe")).model.layers[0].mlp.experts
    assert frozen_experts(experts)
    gate = experts._apply_gate
    experts._apply_gate = lambda both: gate(both.clamp(max=50))
    assert frozen_experts(experts) is None


@pytest.mark.parametrize(
    "settings",
    [{}, {"temperature": 0.5}, {"top_k": 5}, {"top_p": 0.6}, {"top_k": 8, "top_p": 0.7, "temperature": 2.0}],
)
@pytest.mark.parametrize("shortlist", [3, 512])
def test_tokens_are_drawn_from_the_distribution_that_transformers_defines(settings, shortlist, monkeypatch):
    monkeypatch.setattr("treadle.rollout.native.drawing._SHORTLIST", shortlist)
    sampling, prompt, count = Sampling(max_tokens=1, **settings), [7, 8, 9], 3000
    logits = tiny_models.plain(tiny_models.folder())(torch.tensor([prompt])).logits[:, -1].detach()
    logits = transformers.TopKLogitsWarper(sampling.top_k or 10**6)(None, logits / sampling.temperature)
    expected = transformers.TopPLogitsWarper(sampling.top_p)(None, logits).softmax(-1)[0]

    completions = generate(make_sampler(), [Request(prompt, sampling, seed) for seed in range(count)])
    seen = torch.tensor([c.tokens[0] for c in completions]).bincount(minlength=len(expected))
    assert not seen[expected == 0].any()
    assert ((seen - count * expected).abs() <= 4.5 * (count * expected * (1 - expected)).sqrt() + 1).all()


@BOTH_PATHS
def test_a_seed_gives_the_same_tokens_in_any_batch_and_seeds_differ(family):
    sampler = make_sampler(family, endless=True)
    settings = [{}, {"top_p": 0.9}, {"top_k": 7}, {"temperature": 2.0}]
    requests = [Request([5, 6, 7], Sampling(max_tokens=10, **settings[i % 4]), seed=i) for i in range(12)]
    together = [completion.tokens for completion in generate(sampler, requests)]
    assert together == [generate(sampler, [request])[0].tokens for request in requests]
    assert len(set(map(tuple, together))) == len(requests)


def test_every_declared_end_id_stops_a_response_and_is_kept():
    completions = generate(make_sampler(), make_requests(200, max_tokens=20, temperature=5.0))
    ends = collections.Counter(
        c.tokens[-1] if c.stop_reason == "stop" else len(c.tokens) for c in completions
    )
    assert ends.keys() == STOPS | {20}
    assert not any(STOPS & set(c.tokens[:-1]) for c in completions)
    assert all(c.stop_reason == "stop" for c in completions if c.tokens[-1] in STOPS)


def test_a_stop_string_ends_a_response_across_tokens_but_not_from_the_prompt():
    sampler, tokenizer = make_sampler(endless=True), tiny_models.tokenizer()
    prompt = tokenizer.encode("xyz")
    (free,) = generate(sampler, [Request(prompt, Sampling(max_tokens=30, temperature=3.0), seed=1)])
    stop = tokenizer.decode(free.tokens[10:13])
    across = "z" + tokenizer.decode(free.tokens[:2])
    (stopped,) = generate(
        sampler, [Request(prompt, Sampling(max_tokens=30, temperature=3.0, stop=(across, stop)), 1)]
    )
    assert (stopped.tokens, stopped.stop_reason) == (free.tokens[:13], "stop")


def test_a_response_ends_where_the_context_does():
    (completion,) = generate(
        make_sampler("gpt2", endless=True), [Request([5] * 250, Sampling(max_tokens=50))]
    )
    assert (len(completion.tokens), completion.stop_reason) == (6, "length")


@BOTH_PATHS
@pytest.mark.parametrize("limits", [{"cache_tokens": 60}, {"cache_tokens": 130}, {"max_sequences": 2}])
def test_what_does_not_fit_waits_and_comes_out_the_same(family, limits):
    requests = make_requests(max_tokens=40)
    free = generate(make_sampler(family, endless=True), requests)
    bounded = generate(make_sampler(family, endless=True, **limits), requests)
    assert [c.tokens for c in bounded] == [c.tokens for c in free]
    torch.testing.assert_close([c.logp for c in bounded], [c.logp for c in free], rtol=0, atol=1e-4)


def test_a_shared_prompt_is_computed_and_stored_once():
    sampler, seen = make_sampler(endless=True, cache_tokens=200 + 8 * 20), []
    sampler._model.get_input_embeddings().register_forward_hook(
        lambda _, ids, __: seen.append(ids[0].numel())
    )
    generate(sampler, [Request([9] * 200, Sampling(max_tokens=3), seed) for seed in range(8)])
    assert seen == [199 + 8, 8, 8]


@BOTH_PATHS
def test_a_late_request_joins_the_running_ones(family):
    sampler, model = make_sampler(family, endless=True), tiny_models.plain(tiny_models.folder(family))
    long, short = Request([5, 6], Sampling(max_tokens=60)), Request([7, 8, 9], Sampling(max_tokens=3))

    async def run():
        running = asyncio.create_task(sampler.generate(long))
        await after_steps(sampler, 2)
        assert_logp_is_plain(model, short, await sampler.generate(short))
        assert not running.done()
        assert_logp_is_plain(model, long, await running)

    asyncio.run(run())


@BOTH_PATHS
def test_abort_returns_partial_output_and_leaves_the_others_alone(family):
    sampler, requests = make_sampler(family, endless=True, max_sequences=3), make_requests(5, max_tokens=40)
    whole = generate(sampler, requests)

    async def run():
        tasks = [asyncio.create_task(sampler.generate(request)) for request in requests]
        await after_steps(sampler, 3)
        assert await sampler.abort("1") == ["1"]
        assert await sampler.abort("1") == await sampler.abort("unknown") == []
        await after_steps(sampler, 8)
        assert await sampler.abort() == ["0", "2", "3", "4"]
        return await asyncio.gather(*tasks)

    aborted = asyncio.run(run())
    assert [len(aborted[i].tokens) for i in (0, 1, 2, 4)] == [8, 3, 8, 0]
    for partial, full in zip(aborted, whole, strict=True):
        assert partial.stop_reason == "aborted"
        assert partial.tokens == full.tokens[: len(partial.logp)]
    assert [c.tokens for c in generate(sampler, requests)] == [c.tokens for c in whole]


@pytest.mark.parametrize("reset_cache", [True, False])
def test_abort_of_all_empties_the_cache_unless_the_caller_declines(reset_cache, monkeypatch):
    monkeypatch.setattr(graphs, "_CPU_ROWS", 0)  # a graph's spare rows would count as tokens
    sampler, seen = make_sampler(endless=True), []
    sampler._model.get_input_embeddings().register_forward_hook(
        lambda _, ids, __: seen.append(ids[0].numel())
    )

    async def run():
        running = asyncio.create_task(sampler.generate(Request([9] * 100, Sampling(max_tokens=100))))
        await after_steps(sampler, 2)
        await sampler.abort(reset_cache=reset_cache)
        await sampler.generate(Request([9] * 100, Sampling(max_tokens=1)))
        await running

    asyncio.run(run())
    assert seen[-1] == (100 if reset_cache else 1)


def test_a_cancelled_caller_frees_its_place():
    sampler = make_sampler(endless=True)

    async def run():
        task = asyncio.create_task(sampler.generate(Request([5], Sampling(max_tokens=200))))
        await after_steps(sampler, 1)
        task.cancel()
        await asyncio.gather(task, return_exceptions=True)
        return await sampler.abort()

    assert asyncio.run(run()) == []


@pytest.mark.parametrize("family", ["llama", "qwen2", "gpt2", "qwen3_moe", "qwen3_5_text", "mamba"])
def test_new_weights_apply_at_once_to_running_requests_and_cached_prompts(family):
    old, new = (tiny_models.plain(tiny_models.folder(family, seed)) for seed in (0, 1))
    sampler, request = make_sampler(family, endless=True), Request([6, 7] * 20, Sampling(max_tokens=12))

    async def run():
        running = asyncio.create_task(sampler.generate(request))
        await after_steps(sampler, 3)
        await load(sampler, new, version=7)
        return await running, await sampler.generate(request)

    spanning, later = asyncio.run(run())
    before = spanning.versions.count(0)
    assert 3 <= before <= 4
    assert spanning.versions[before:] + later.versions == [7] * (24 - before)
    assert_logp_is_plain(old, request, spanning, slice(before))
    assert_logp_is_plain(new, request, spanning, slice(before, None))
    assert_logp_is_plain(new, request, later)


def test_requests_wait_while_it_sleeps_and_weights_load_before_the_cache_wakes():
    sampler, new = make_sampler(), tiny_models.plain(tiny_models.folder(seed=1))
    (request,) = make_requests(1)

    async def run():
        await sampler.sleep()
        waiting = asyncio.create_task(sampler.generate(request))
        await sampler.wake(cache=False)
        await asyncio.sleep(0.05)
        await load(sampler, new, 1)
        assert not waiting.done()
        await sampler.wake(cache=True)
        return await waiting

    assert_logp_is_plain(new, request, asyncio.run(run()))


def test_bad_requests_and_weights_are_refused_and_do_no_harm():
    sampler = make_sampler(cache_tokens=100)
    for tokens, error, message in [
        ([], ValueError, "one or more"),
        ([5, 999], ValueError, "from 0 to 50"),
        ([5] * 256, UserError, "context"),
        ([5] * 95, UserError, "rollout.cache_tokens"),
    ]:
        with pytest.raises(error, match=message):
            generate(sampler, [Request(tokens, Sampling(max_tokens=10))])
    with pytest.raises(ValueError, match="already running"):
        generate(sampler, make_requests(1) * 2)
    with pytest.raises(ValueError, match="missing, unknown or of another shape"):
        asyncio.run(load(sampler, tiny_models.plain(tiny_models.folder("qwen2")), 1))
    (request,) = make_requests(1)
    assert_logp_is_plain(tiny_models.plain(tiny_models.folder()), request, generate(sampler, [request])[0])


def test_a_failing_step_reaches_its_callers():
    sampler, broken = make_sampler(), tiny_models.plain(tiny_models.folder())
    broken.model.norm.weight.data.fill_(torch.nan)
    asyncio.run(load(sampler, broken, 1))
    with pytest.raises(FloatingPointError):
        generate(sampler, make_requests(2))


@pytest.mark.parametrize("family", ["qwen3_moe", "qwen3_5_moe_text"])
def test_routes_are_those_of_a_plain_pass_also_for_cached_and_redone_tokens(family):
    sampler, model = make_sampler(family, cache_tokens=60), tiny_models.plain(tiny_models.folder(family))
    requests, seen = make_requests(6, router_replay=True), []
    for layer in model.model.layers:
        layer.mlp.gate.register_forward_hook(lambda _, __, output: seen.append(output[2]))
    assert generate(sampler, make_requests(1))[0].routes is None
    sampler._turn = asyncio.Lock()  # for another event loop
    for request, completion in zip(requests, generate(sampler, requests), strict=True):
        seen.clear()
        assert_logp_is_plain(model, request, completion)
        assert completion.routes.tolist() == torch.stack(seen, 1)[:-1].tolist()


@pytest.mark.filterwarnings("ignore:::peft")
@BOTH_PATHS
def test_the_sampler_follows_the_adapter(family):
    start, requests = tiny_models.adapter(family), make_requests(3)
    model = tiny_models.with_adapter(family, start).requires_grad_(False)
    options = ModelOptions(path=tiny_models.folder(family), dtype="float32", lora_adapter=start)
    sampler = NativeSampler(options, device=torch.device("cpu"))
    adapter = {name: p for name, p in model.base_model.model.named_parameters() if "lora_" in name}

    async def run():
        for version in (1, 2):
            for request in requests:
                assert_logp_is_plain(model, request, await sampler.generate(request))
            transport = SameProcess()
            transport.send((name, value.mul_(-1.5)) for name, value in adapter.items())
            await sampler.load(
                Weights({name: value.shape for name, value in adapter.items()}, transport), version
            )

    asyncio.run(run())


@pytest.mark.parametrize("family", ["qwen3_vl", "qwen3_vl_moe", "qwen2_vl", "idefics3"])
@pytest.mark.parametrize("pass_tokens", [2048, 7])  # which cuts through images
def test_image_prompts_get_the_log_probs_of_plain_transformers(family, pass_tokens):
    options = ModelOptions(path=tiny_vision.folder(family), dtype="float32")
    sampler, model = NativeSampler(options, device=torch.device("cpu")), tiny_vision.plain(options.path)
    sampler._decoder._scheduler._pass_tokens = pass_tokens
    prompts = tiny_vision.prompts(ImageProcessor(options)) * 2
    requests = [
        Request(tokens, Sampling(max_tokens=4), seed, images=images)
        for seed, (tokens, _, images) in enumerate(prompts)
    ]
    for (tokens, pictures, _), completion in zip(prompts, generate(sampler, requests), strict=True):
        # transformers fails on a placeholder that was sampled.
        new = completion.tokens[: [*completion.tokens, tiny_vision.IMAGE].index(tiny_vision.IMAGE) + 1]
        logits = tiny_vision.plain_logits(model, tokens + new[:-1], pictures)[len(tokens) - 1 :].detach()
        expected = logits.log_softmax(-1)[range(len(new)), new]
        torch.testing.assert_close(torch.tensor(completion.logp[: len(new)]), expected, rtol=0, atol=1e-4)
