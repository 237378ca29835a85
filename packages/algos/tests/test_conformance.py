"""The public functions against figures that verl computes. `ALGOS_VECTORS` names another file of them.

Where a default differs from verl on purpose, a test says so and reaches verl's figure another way.
"""

import json
import os
from pathlib import Path

import pytest
import torch
from algos_batches import call

from treadle import algos

VECTORS = json.loads(
    Path(os.environ.get("ALGOS_VECTORS") or Path(__file__).with_name("vectors.json")).read_text()
)
INPUTS = {
    name: torch.tensor(value, dtype=torch.int64 if name == "groups" else torch.float64)
    for name, value in VECTORS["inputs"].items()
}


def advantage(name, given, options):
    function, mask = algos.ADVANTAGES[name], given["mask"]
    options = options | {"count": "rewards", "zero_tail": True}
    if name == "gae":
        return dict(zip(["advantages", "returns"], call(function, given, options), strict=True))
    alone = (given["groups"][:, None] == given["groups"]).sum(1) == 1
    if not alone.any() or name in ("reinforce_plus_plus", "remax") or name.endswith("token_baseline"):
        return {"advantages": call(function, given, options)}

    # A group of one gets zero here, and its raw score in verl.
    scores = given["rewards"].sum(1)
    if name == "gpg":
        scores = scores * len(scores) / scores.count_nonzero().clamp(min=1)
    if name == "gdpo":
        scores = scores.new_tensor(options["weights"]) @ given["reward_components"]
    advantages = call(function, given, options, whiten=False) + (scores * alone)[:, None] * mask
    whitens = name in ("gdpo", "reinforce_plus_plus_baseline")
    return {"advantages": algos.whiten(advantages, mask) if whitens else advantages}


def weights(mask, options):
    # verl falls back on the padded width, which is no property of the data.
    return algos.token_weights(
        mask, options["aggregation"], length_norm=options.get("length_norm", mask.shape[1])
    )


def policy_loss(name, given, options):
    mask, logp = given["mask"], given["logp"].requires_grad_()
    if name in algos.SELECTIONS:
        given["selected"] = call(algos.SELECTIONS[name], given, options)
    loss = call(algos.POLICY_LOSSES[name], given, options).loss * weights(mask, options)
    if options.get("use_is_weights") and name == "geo_mean":
        # verl gives this loss alone the geometric mean of a row's importance weights.
        logs = (given["is_weights"] + 1e-10).log() * mask
        loss = loss * (logs.sum(1, keepdim=True) / mask.sum(1, keepdim=True).clamp(min=1)).exp()
    elif options.get("use_is_weights"):
        loss = loss * given["is_weights"]
    return {"loss": loss.sum(), "grad": torch.autograd.grad(loss.sum(), logp)[0]}


def kl(name, given, options):
    logp = given["logp"].requires_grad_()
    divergence = algos.kl(logp, given["ref_logp"], given["mask"], name)
    return {"kl": divergence, "grad": torch.autograd.grad(divergence.sum(), logp)[0]}


def value_loss(name, given, options):
    mask, values = given["mask"], given["new_values"].requires_grad_()
    terms = algos.value_loss(values, given["values"], given["returns"], mask, clip=options["clip"])
    loss = (terms.loss * weights(mask, options)).sum()
    return {"loss": loss, "grad": torch.autograd.grad(loss, values)[0]}


def importance_weights(name, given, options):
    return {"weights": call(algos.importance_weights, given, options, level=name)}


def rejection(name, given, options):
    return {"mask": call(algos.rejection_mask, given, options, rule=name)}


KINDS = {run.__name__: run for run in (advantage, policy_loss, kl, value_loss, importance_weights, rejection)}


@pytest.mark.parametrize("case", VECTORS["cases"], ids=lambda case: f"{case['kind']}-{case['name']}")
def test_matches_verl(case):
    options = dict(case["options"])
    given = {name: value.clone() for name, value in INPUTS.items()}
    given["mask"] = given[options.pop("mask", "mask")]
    if case["kind"] == "advantage":
        del given["is_weights"]

    actual = KINDS[case["kind"]](case["name"], given, options)

    assert actual.keys() == case["expected"].keys()
    for name, expected in case["expected"].items():
        expected = torch.tensor(expected, dtype=torch.float64)
        torch.testing.assert_close(actual[name].double(), expected, rtol=1e-4, atol=1e-5)
