"""A sampler that many tests share, and the reference that it is held to."""

import asyncio
import contextlib
import functools

import cpu_servers
import psutil
import pytest
import tiny_models
import torch

from treadle.engines.models import ModelOptions
from treadle.protocol import Request, Sampling, Weights
from treadle.rollout import SamplerOptions, open_sampler

CONTEXT = 2048
ENDS = [tiny_models.EOS, tiny_models.END_OF_TURN]


def started(backend, **more):
    """The options that start a server. Where none is installed, this skips the test."""
    if backend == "native":
        return {"backend": backend}
    if not cpu_servers.PYTHON:
        pytest.skip("./bazel test //tests:servers installs the servers, or set SERVERS_PYTHON")
    return {"backend": backend, "python": cpu_servers.PYTHON, **cpu_servers.SETTINGS[backend], **more}


@functools.cache
def weights(seed, family="llama", *, ends=True):
    """Plain transformers. Without `ends` the logits of the end ids are zero, so that top-k rules them out."""
    model = tiny_models.plain(tiny_models.folder(family, seed)).requires_grad_(False)
    if not ends:
        model.lm_head.weight[ENDS] = 0
    return model


def plain_logp(model, request, completion):
    """`[new tokens, vocabulary]`, from one pass."""
    logits = model(torch.tensor([[*request.tokens, *completion.tokens]])).logits[0]
    return (logits[len(request.tokens) - 1 : -1] / (request.sampling.temperature or 1)).log_softmax(-1)


def assert_from(model, request, completion, part=slice(None)):
    expected = plain_logp(model, request, completion)[range(len(completion.tokens)), completion.tokens]
    torch.testing.assert_close(torch.tensor(completion.logp)[part], expected[part], rtol=0, atol=2e-4)


async def under_way(served, requests):
    """Starts them, and waits for a later request to write some tokens, by when they have too."""
    tasks = [asyncio.create_task(served.sampler.generate(request)) for request in requests]
    for _ in range(2):
        await asyncio.sleep(0)
        await served.sampler.generate(Request([9], Sampling(max_tokens=6, top_k=5)))
    return tasks


def listening():
    """The addresses at which this process and its descendants listen."""
    family = [psutil.Process(), *psutil.Process().children(recursive=True)]
    return {c.laddr for process in family for c in process.net_connections() if c.status == "LISTEN"}


class Served:
    """An open sampler, with the event loop that it lives on."""

    def __init__(self, runner, sampler, backend):
        self.runner, self.sampler, self.backend = runner, sampler, backend
        self.version = 0

    def run(self, work):
        return self.runner.run(asyncio.wait_for(work, 240))

    def generate(self, requests):
        async def together():
            return await asyncio.gather(*map(self.sampler.generate, requests))

        return self.run(together())

    async def load(self, model, *, near=True, tensors=None):
        self.version += 1
        shapes = {name: tuple(value.shape) for name, value in model.named_parameters()}
        transport = await self.sampler.inlet(near=near)
        outcomes = await asyncio.gather(
            asyncio.to_thread(transport.send, tensors or model.named_parameters()),
            self.sampler.load(Weights(shapes, transport), self.version),
            return_exceptions=True,
        )
        for error in filter(None, outcomes):
            raise error
        return transport

    def use(self, model, **how):
        self.run(self.load(model, **how))
        return model


@contextlib.contextmanager
def serve(logs, family="llama", routes=False, **options):
    model = ModelOptions(
        path=tiny_models.folder(family), dtype="float32", overrides={"max_position_embeddings": CONTEXT}
    )
    opening = open_sampler(
        model,
        SamplerOptions(**options),
        longest=CONTEXT,
        device=torch.device("cpu"),
        logs=logs,
        routes=routes,
    )
    with asyncio.Runner() as runner:
        stack = contextlib.AsyncExitStack()
        try:
            yield Served(runner, runner.run(stack.enter_async_context(opening)), options["backend"])
        finally:
            runner.run(stack.aclose())
