import pickle

import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from treadle.protocol import DataProto

quick = settings(max_examples=60, derandomize=True, deadline=None, database=None)
LENGTHS = st.lists(st.integers(0, 6), max_size=8)


def make(lengths):
    """Token `t` of row `r` is `100 * r + t`, so that each value says where it belongs."""
    tokens = [[100 * row + t for t in range(length)] for row, length in enumerate(lengths)]
    batch = DataProto.from_lists(
        {"tokens": tokens, "odd": [[token % 2 == 1 for token in row] for row in tokens]},
        {"row": list(range(len(tokens))), "name": [f"r{row}" for row in range(len(tokens))]},
    )
    batch.set_flat("pair", torch.stack([batch.flat("tokens"), -batch.flat("tokens")], 1))
    return batch, tokens


def lists(batch, name="tokens"):
    return [row.tolist() for row in batch.flat(name).split(batch.lengths.tolist())] if len(batch) else []


def assert_rows(batch, tokens, rows):
    assert lists(batch) == [tokens[row] for row in rows]
    assert lists(batch, "pair") == [[[token, -token] for token in tokens[row]] for row in rows]
    assert batch["row"].tolist() == list(rows)
    assert batch["name"].tolist() == [f"r{row}" for row in rows]


@quick
@given(LENGTHS, st.data())
def test_rows_are_selected_as_from_a_list(lengths, data):
    batch, tokens = make(lengths)
    rows = range(len(lengths))
    part = data.draw(st.slices(len(lengths)))
    assert_rows(batch[part], tokens, rows[part])
    keep = data.draw(st.lists(st.booleans(), min_size=len(rows), max_size=len(rows)))
    assert_rows(batch[torch.tensor(keep, dtype=torch.bool)], tokens, [row for row in rows if keep[row]])
    assert_rows(batch[[]], tokens, [])
    if lengths:
        chosen = data.draw(st.lists(st.integers(-len(rows), len(rows) - 1), min_size=1))
        assert_rows(batch[chosen], tokens, [rows[row] for row in chosen])
        assert_rows(batch[chosen[0]], tokens, [rows[chosen[0]]])


@quick
@given(LENGTHS.filter(len), st.integers(1, 12))
def test_a_split_fills_its_budget_and_concatenates_to_the_whole(lengths, budget):
    batch, tokens = make(lengths)
    parts = batch.split(budget)
    assert all(part.lengths.sum() <= budget or len(part) == 1 for part in parts)
    assert all(a.lengths.sum() + b.lengths[0] > budget for a, b in zip(parts, parts[1:], strict=False))  # noqa: RUF007
    assert_rows(DataProto.concat([make([])[0], *parts]), tokens, range(len(lengths)))


@quick
@given(LENGTHS)
def test_the_padded_view_goes_there_and_back(lengths):
    batch, tokens = make(lengths)
    width = max(lengths, default=0)
    assert batch.padded("tokens", -1).tolist() == [row + [-1] * (width - len(row)) for row in tokens]
    batch.set_padded("copy", batch.padded("pair"))
    assert torch.equal(batch.flat("copy"), batch.flat("pair"))

    odd = batch.where("odd")
    assert lists(odd) == [[token for token in row if token % 2] for row in tokens]
    batch.set_padded("doubled", 2 * odd.padded("tokens", 7), where="odd")
    assert lists(batch, "doubled") == [[2 * token * (token % 2) for token in row] for row in tokens]


def test_gradients_flow_through_the_padded_view():
    batch, _ = make([2, 1])
    batch.set_flat("x", torch.ones(3, requires_grad=True))
    (batch.padded("x") * torch.tensor([[1.0, 2], [3, 4]])).sum().backward()
    assert batch.flat("x").grad.tolist() == [1, 2, 3]


def test_minibatches_cover_each_row_once_an_epoch_in_a_seeded_order():
    batch, _ = make([1] * 10)

    def order(**options):
        return [part["row"].tolist() for part in batch.minibatches(4, epochs=2, **options)]

    parts = order(seed=1)
    assert [len(part) for part in parts] == [4, 4, 2] * 2
    assert sorted(sum(parts[:3], [])) == sorted(sum(parts[3:], [])) == list(range(10))  # noqa: RUF017
    assert parts[:3] != parts[3:]
    assert parts == order(seed=1) != order(seed=2)

    batch["group"] = [row % 5 for row in range(10)]
    assert [len({row % 5 for row in part}) for part in order(together="group")] == [4, 1] * 2
    assert [len(part) for part in order(together="group")] == [8, 2] * 2


def test_jagged_tensors_and_the_tensordict_share_the_batch_s_memory():
    batch, tokens = make([3, 1, 2])
    batch["sum"] = batch["tokens"] + batch["tokens"]
    assert [row.tolist() for row in batch["sum"].unbind()] == [[2 * token for token in row] for row in tokens]
    assert batch["tokens"].to_padded_tensor(0).shape == (3, 3)
    view = batch.tensordict()
    assert view.batch_size == (3,)
    assert list(view["name"]) == ["r0", "r1", "r2"]
    assert view["tokens"].values().data_ptr() == batch.flat("tokens").data_ptr()
    assert (view["sum"] - view["tokens"]).values().tolist() == batch.flat("tokens").tolist()


def test_a_pickled_slice_is_small_and_its_tensors_travel_out_of_band():
    batch, tokens = make([90] * 200)
    batch.set_flat("half", batch.flat("tokens").bfloat16())
    assert len(pickle.dumps(batch[3:5])) < len(pickle.dumps(batch)) / 50
    buffers = []
    head = pickle.dumps(batch[3:9], protocol=5, buffer_callback=buffers.append)
    assert len(head) < 1500
    copy = pickle.loads(head, buffers=buffers)
    assert_rows(copy, tokens, range(3, 9))
    assert copy.flat("half").dtype == torch.bfloat16
    assert copy.flat("half").data_ptr() == batch[3:9].flat("half").data_ptr()


def test_lists_in_a_row_field_stay_one_object_a_row():
    batch, _ = make([1, 1])
    batch["images"] = [["a", "b"], ["c", "d"]]
    assert batch[[1]]["images"].tolist() == [["c", "d"]]
    assert "images" in batch
    assert "images" not in batch.select("tokens", "row")


def test_fields_that_do_not_fit_are_refused_by_name():
    batch, _ = make([2, 1])
    with pytest.raises(ValueError, match="'reward' has 3 values for 2 rows"):
        batch["reward"] = [1, 2, 3]
    with pytest.raises(ValueError, match="'logp'"):
        batch["logp"] = make([1, 2])[0]["tokens"]
    with pytest.raises(ValueError, match="'logp'"):
        batch.set_padded("logp", torch.zeros(2, 3))
    with pytest.raises(ValueError, match="'b'"):
        DataProto.from_lists({"a": [[1, 2]], "b": [[1]]})
    with pytest.raises(ValueError, match="'name'"):
        DataProto.concat([batch, batch.select("tokens", "odd", "pair", "row")])
    with pytest.raises(KeyError, match="absent"):
        batch["absent"]
    with pytest.raises(IndexError):
        batch[2]


@pytest.mark.parametrize("seed", range(8))
@pytest.mark.parametrize("stretch", [1, 400])  # long stretches are copied in another way
def test_masking_padding_and_taking_rows_agree_with_plain_lists(seed, stretch):
    random = np.random.default_rng(seed)
    masks = [np.repeat(random.random(random.integers(5)) < 0.6, stretch) for _ in range(6)]
    masks[0] = np.ones(stretch, bool)
    rows = [torch.randn(len(mask), 2).bfloat16() for mask in masks]
    batch = DataProto.from_lists({"x": rows, "keep": masks})
    kept = [row[mask] for row, mask in zip(rows, masks, strict=True)]
    padded = batch.where("keep").padded("x", fill=7)
    assert torch.equal(padded, torch.nn.utils.rnn.pad_sequence(kept, batch_first=True, padding_value=7))
    batch.set_padded("back", padded, where="keep")
    assert torch.equal(batch.flat("back"), batch.flat("x") * batch.flat("keep")[:, None])
    batch.set_padded("same", batch.padded("x"))
    assert torch.equal(batch[[4, 0, 4]].flat("same"), torch.cat([rows[4], rows[0], rows[4]]))
