"""Rows with images, against plain transformers with one row at a time."""

import numpy as np
import pytest
import tiny_vision
import torch
from test_engine import CPU, WEIGHTED, gradients

from treadle.engines import Engine, ModelOptions, TrainOptions, models
from treadle.protocol import DataProto, Image

CLOSE = {"rtol": 1e-3, "atol": 3e-4}


def image_batch(path, responses=([9, 10, 11], [9, 12])):
    """Also the pictures of each row."""
    prompts = tiny_vision.prompts(models.ImageProcessor(ModelOptions(path=path)))
    rows = [(*prompt, response) for prompt in prompts for response in responses]
    fields = {
        "tokens": [tokens + response for tokens, _, _, response in rows],
        "loss_mask": [[False] * len(tokens) + [True] * len(response) for tokens, _, _, response in rows],
    }
    batch = DataProto.from_lists(fields, {"images": [row[2] for row in rows]})
    batch.set_flat("weight", torch.arange(len(batch.flat("tokens"))).cos())
    return batch, [row[1] for row in rows]


def plain_image_results(path, batch, pictures):
    model, logps = tiny_vision.plain(path), []
    for index, shown in enumerate(pictures):
        tokens, mask, weight = (batch[index].flat(name) for name in ("tokens", "loss_mask", "weight"))
        policy = torch.distributions.Categorical(logits=tiny_vision.plain_logits(model, tokens, shown)[:-1])
        logp = policy.log_prob(tokens[1:])
        ((logp + 0.3 * policy.entropy()) * weight[1:])[mask[1:]].sum().backward()
        logps += [torch.zeros(1), logp.detach() * mask[1:]]
    return torch.cat(logps), {name: p.grad for name, p in model.named_parameters(prefix="model")}


def make_engine(path, options=None, **model):
    options = TrainOptions(grad_clip=None, **options or {})
    return Engine(ModelOptions(path=path, dtype="float32", **model), options, device=CPU)


@pytest.mark.parametrize(
    ("family", "packs", "options"),
    [
        *[(family, True, {}) for family in tiny_vision.FAMILIES],
        ("qwen3_vl", True, {"micro_batch_tokens": 20, "recompute": True}),
        ("qwen3_vl", False, {}),
        ("idefics3", False, {}),
    ],
    ids=str,
)
def test_image_rows_get_the_outputs_and_gradients_of_plain_transformers(family, packs, options, monkeypatch):
    if not packs:
        monkeypatch.setattr(models.loading, "plug_in_attention", lambda _: None)
    path = tiny_vision.folder(family)
    engine, (batch, pictures) = make_engine(path, options), image_batch(path)
    assert engine.backend.packs == packs
    logp, expected = plain_image_results(path, batch, pictures)
    torch.testing.assert_close(engine.infer(batch, ["logp"]).flat("logp"), logp, rtol=0, atol=5e-5)
    torch.testing.assert_close(gradients(engine, batch)[0], expected, **CLOSE)


def test_a_frozen_tower_stays_and_sees_each_image_once_and_a_sampled_placeholder_is_a_token(tmp_path):
    path = tiny_vision.folder("qwen3_vl_moe")
    engine, calls = make_engine(path, {"lr": 0.01}, freeze_vision=True), []
    batch, _ = image_batch(
        path, responses=([tiny_vision.IMAGE, tiny_vision.START, 9], [tiny_vision.VIDEO, 9])
    )
    engine.backend.network.model.model.visual.register_forward_hook(lambda *_: calls.append(1))
    assert engine.update(batch, WEIGHTED)["skipped_updates"] == 0
    assert len(calls) == 3
    engine.export(tmp_path)
    before, after = (tiny_vision.plain(folder).state_dict() for folder in (path, tmp_path))
    assert {name for name in before if before[name].equal(after[name])} == {
        n for n in before if "visual" in n
    }


def test_a_slice_of_a_pass_shows_the_tower_only_its_own_images():
    images = [Image(key, 1, [1] * size, {}) for key, size in enumerate([2, 3, 4, 2])]
    marked = models.mark_images(np.ones(11), [images[index] for index in (0, 3, 1, 2)])
    _, pictures = models.Pictures.unmark(marked, images)
    part = pictures.between(3, 6)  # the end of the last image, and the start of the second
    assert part.images == [images[1], images[3]]
    assert (part.places.tolist(), part.parts.tolist()) == ([0, 1, 2], [4, 0, 1])


def test_a_row_that_is_cut_inside_its_image_is_refused():
    path = tiny_vision.folder()
    images = image_batch(path)[0]["images"][:1]
    fields = {"tokens": [[5, tiny_vision.IMAGE, 9]], "loss_mask": [[False, False, True]]}
    with pytest.raises(ValueError, match="take 8 placeholders, and it has 1"):
        make_engine(path).infer(DataProto.from_lists(fields, {"images": images}), ["logp"])
