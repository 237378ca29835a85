"""The parts of a cluster that need no process of their own. tests/test_ray.py has the whole."""

import asyncio
import sys
from dataclasses import dataclass

import numpy as np
import pytest
import torch

from treadle.protocol import DataProto, UserError
from treadle.trainer import shipping
from treadle.trainer.cluster.balancing import balanced_rows
from treadle.trainer.cluster.references import refer, resolved, set_aside, to_send


def groups_of(random, count, size=8):
    prompts = np.repeat(random.integers(1, 300, count), size)
    lengths = prompts + random.lognormal(5, 1, len(prompts)).clip(1, 1000).astype(int)
    rows = {"groups": np.repeat(random.permutation(count), size), "prompt_lengths": prompts}
    return DataProto.from_lists({"tokens": [np.zeros(length) for length in lengths]}, rows)


def computed(batch):
    prompts = dict(zip(batch["groups"].tolist(), batch["prompt_lengths"].tolist(), strict=True))
    return int((batch.lengths - batch["prompt_lengths"]).sum()) + sum(prompts.values())


@pytest.mark.parametrize("seed", range(5))
@pytest.mark.parametrize(("count", "ranks"), [(1, 2), (3, 2), (5, 4), (64, 8), (100, 7)])
def test_ranks_get_equal_tokens_and_groups_stay_whole_where_they_fit(seed, count, ranks):
    batch = groups_of(np.random.default_rng(seed), count)
    rows = balanced_rows(batch, ranks)
    assert sorted(np.concatenate(rows)) == list(range(len(batch)))
    loads = [computed(batch[part]) for part in rows]
    assert max(loads) <= 1.05 * np.mean(loads) + (int(batch.lengths.max()) if count < 8 else 0)
    pieces = sum(len(batch[part]["groups"].unique()) for part in rows)
    assert pieces <= 2 * count if count < 8 else pieces == count


def test_ranks_beyond_the_rows_get_none():
    batch = DataProto.from_lists({"tokens": [[1], [1, 2], [1, 2, 3]]})
    assert sorted(rows.tolist() for rows in balanced_rows(batch, 4)) == [[], [0], [1], [2]]


def test_any_rows_get_their_bulk_fields_back():
    async def run():
        batches, lights = [groups_of(np.random.default_rng(seed), 2) for seed in range(3)], []
        for batch in batches:
            batch.set_flat("routes", torch.randint(99, (len(batch.flat("tokens")), 2, 3)))
            batch["images"] = [np.random.default_rng().random(3) for _ in range(len(batch))]
            light, bulk = set_aside(batch, ["routes", "images"])
            assert "routes" not in light
            refer(light, asyncio.ensure_future(asyncio.sleep(0, bulk)))
            lights.append(light)
        rows = [40, 3, 3, 17, 47]
        return await resolved(DataProto.concat(lights)[rows]), DataProto.concat(batches)[rows]

    found, expected = asyncio.run(run())
    assert torch.equal(found.flat("routes"), expected.flat("routes"))
    assert np.array_equal(np.stack(found["images"]), np.stack(expected["images"]))


def test_a_rank_without_rows_gets_the_bulk_fields_empty():
    light, _ = set_aside(groups_of(np.random.default_rng(0), 1), ["tokens"])
    refer(light, object())
    assert "tokens" not in to_send(light, ["tokens", "groups"])
    empty = asyncio.run(resolved(to_send(light[np.arange(0)], ["tokens", "groups"])))
    assert (len(empty.flat("tokens")), len(empty["groups"])) == (0, 0)


@dataclass(frozen=True)
class Named:
    functions: tuple


def test_code_travels_with_its_small_files_and_without_secrets_or_outputs(tmp_path, monkeypatch):
    names = [
        "a.py",
        "words.txt",
        "lib/b.py",
        ".env",
        ".git/x",
        "runs/r/run.lock",
        "runs/r/x",
        "env/pyvenv.cfg",
    ]
    for name in names:
        (tmp_path / "code" / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / "code" / name).write_text(name)
    (tmp_path / "code/big.bin").write_bytes(bytes(2**20 + 1))
    monkeypatch.setattr(sys, "path", [*sys.path, str(tmp_path / "code")])
    monkeypatch.setattr(shipping, "_moved", {})
    config = Named((f"{tmp_path}/code/a.py:f", "lib.b:g", "json:loads", np.mean, "exact_match"))
    by_file, by_module = shipping.sources_of(config)
    assert by_module.folder == by_file.folder
    assert sorted(by_file.pack()) == ["a.py", "lib/b.py", "words.txt"]

    files = by_file.pack()
    assert by_file.use_in_place()
    by_file.file.write_text("another version")
    assert not by_file.use_in_place()
    by_file.use_copy(files, tmp_path / "node")
    moved, *others = shipping.relocated(config).functions
    assert [*(tmp_path / "node").glob("*/a.py")] == [type(tmp_path)(moved.removesuffix(":f"))]
    assert others == [*config.functions[1:]]

    monkeypatch.setattr(shipping, "_MOST_FILES", 2)
    with pytest.raises(UserError, match="too large to send"):
        by_file.pack()


@pytest.mark.parametrize(
    ("nodes", "accelerator", "devices", "cpus"),
    [
        ([{"CPU": 8}], None, 3, 2),
        ([{"CPU": 2}], None, 3, 0.5),
        ([{"CPU": 6}, {"CPU": 3}], None, 3, 3),
        ([{}, {"CPU": 100, "GPU": 8}], "GPU", 1, 12),
    ],
)
def test_cpus_are_shared_out(nodes, accelerator, devices, cpus):
    from treadle.trainer.cluster.ray_placement import cpus_of_each

    assert cpus_of_each(nodes, accelerator, devices) == cpus
