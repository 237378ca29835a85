"""Both ends talk over real gloo."""

import asyncio
import os
import pickle
import subprocess
import sys

import pytest
import torch

from treadle.protocol import Broadcast, SameProcess, SamplerLost, buckets, listening_store

RECEIVER = """
import asyncio, os
from treadle.protocol import Broadcast, listening_store

store = listening_store("127.0.0.1")
print(store.port, flush=True)

async def main():
    async for _ in Broadcast("127.0.0.1", store.port, "cpu").receive():
        os._exit(1)

asyncio.run(main())
"""


def tensors():
    return {
        "a.weight": torch.randn(5, 3).bfloat16(),
        "a.bias": torch.randn(5),
        "b.scale": torch.tensor(2.0),
        "c.weight": torch.randn(7, 4).T,
        "d.weight": torch.empty(0, 3),
    }


def test_buckets_keep_a_layer_together_and_are_otherwise_within_their_limit():
    found = [list(bucket) for bucket in buckets(tensors().items(), 40)]
    assert found == [["a.weight", "a.bias"], ["b.scale"], ["c.weight"], ["d.weight"]]
    assert len([*buckets(tensors().items())]) == 1


def test_updates_arrive_bit_for_bit_and_links_never_share_a_port(monkeypatch):
    monkeypatch.setenv("GLOO_SOCKET_IFNAME", "lo")
    stores = [listening_store("127.0.0.1") for _ in range(3)]
    assert len({store.port for store in stores}) == 3

    async def update(link, sent):
        sending = asyncio.create_task(asyncio.to_thread(pickle.loads(pickle.dumps(link)).send, sent.items()))
        received = [bucket async for bucket in link.receive()]
        await sending
        assert len(received) > 1
        torch.testing.assert_close({k: v for b in received for k, v in b.items()}, sent, rtol=0, atol=0)

    for store in [*stores, stores[0]]:
        asyncio.run(update(Broadcast("127.0.0.1", store.port, "cpu", bucket_bytes=40), tensors()))


def test_a_sender_learns_that_its_receiver_has_died(monkeypatch):
    monkeypatch.setenv("GLOO_SOCKET_IFNAME", "lo")
    command = [sys.executable, "-c", RECEIVER]
    paths = {"PYTHONPATH": os.pathsep.join(sys.path)}
    with subprocess.Popen(command, stdout=subprocess.PIPE, env=os.environ | paths) as receiver:
        link = Broadcast("127.0.0.1", int(receiver.stdout.readline()), "cpu", bucket_bytes=1)
        with pytest.raises(SamplerLost, match="a broadcast of the weights failed"):
            link.send((f"layer{index}.weight", torch.ones(2**20)) for index in range(99))


def test_in_one_process_a_writer_gets_each_bucket_before_all_are_gathered():
    events = []

    def gather():
        for name in "abc":
            events.append(name)
            yield f"{name}.weight", torch.empty(2**26, device="meta")

    SameProcess(events.extend).send(gather())
    assert events == ["a", "b", "a.weight", "c", "b.weight", "c.weight"]
