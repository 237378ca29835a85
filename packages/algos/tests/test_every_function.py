"""What holds for every function that takes a mask."""

import inspect
import math
import pickle
import typing

import pytest
import torch
from algos_batches import call, for_random_batches, per_token, random_batch, take
from torch.testing import assert_close
from torch.utils._python_dispatch import TorchDispatchMode

from treadle import algos

PUBLIC = {name: value for name in algos.__all__ if inspect.isfunction(value := getattr(algos, name))}
MASKED = [
    name for name in PUBLIC if "mask" in inspect.signature(PUBLIC[name]).parameters and name != "masked"
]
LOSSES = [name for name in MASKED if name.endswith("_loss")]
ROW_LOSSES = ["dpo_loss", "ipo_loss", "sppo_loss"]
TOKEN_LOSSES = [name for name in LOSSES if name not in ROW_LOSSES]
TRAINED = ("logp", "values", "entropy", "topk_logp")
OPTIONS = {"keep_between": (0.7, 1.3), "fraction": 0.3, "cov_low": 0.0, "normalize": True, "gamma": 0.5}


def run(name, batch, weights=1, /, **options):
    """Every tensor that the function gives, and the gradients of its first one."""
    leaves = {key: batch[key].clone().requires_grad_() for key in TRAINED}
    extras = {"generator": torch.Generator().manual_seed(0), "scores": batch["greedy_scores"]}
    result = call(PUBLIC[name], extras, batch, leaves, OPTIONS, options)
    if isinstance(result, algos.Terms):
        result = {"loss": result.loss} | result.metrics
    elif not isinstance(result, dict):
        result = dict(enumerate(result if isinstance(result, tuple) else [result]))
    if (first := next(iter(result.values()))).requires_grad:
        (first * weights).sum().backward()
    return result | {f"grad/{key}": leaf.grad for key, leaf in leaves.items() if leaf.grad is not None}


def check_same_for_any_split(name, batch, weights, cuts):
    whole = run(name, batch, weights)
    parts = [
        run(name, take(batch, rows), weights[rows]) for rows in torch.arange(len(weights)).tensor_split(cuts)
    ]
    assert_close({key: torch.cat([part[key] for part in parts]) for key in whole}, whole)


@pytest.mark.parametrize("name", TOKEN_LOSSES)
@for_random_batches
def test_terms_and_gradients_are_the_same_for_any_split(name, batch):
    cuts = (batch["win_rates"][:2] * len(batch["mask"])).long().sort().values
    check_same_for_any_split(name, batch, algos.token_weights(batch["mask"], "seq-mean-token-mean"), cuts)


@pytest.mark.parametrize("aggregation", typing.get_args(algos.Aggregation))
@pytest.mark.parametrize("name", TOKEN_LOSSES)
def test_rows_of_one_and_nine_tokens_give_the_same_together_and_apart(name, aggregation):
    batch = random_batch(0, rows=2, tokens=9) | {"mask": torch.arange(9) < torch.tensor([[1], [9]])}
    weights = algos.token_weights(batch["mask"], aggregation, length_norm=16)
    short = {key: x[:, :1] if key in per_token(batch) else x for key, x in take(batch, slice(1)).items()}
    together, apart = run(name, batch, weights), run(name, short, weights[:1, :1])
    assert_close(apart, {key: x[:1, :1] for key, x in together.items()})
    check_same_for_any_split(name, batch, weights, [1])


@pytest.mark.parametrize("aggregation", typing.get_args(algos.Aggregation))
def test_the_rows_of_an_episode_weigh_as_one_row(aggregation):
    split, whole = (torch.arange(5) < torch.tensor(sizes)[:, None] for sizes in ([1, 2, 0, 4], [5, 2]))
    weights = algos.token_weights(split, aggregation, length_norm=4, episodes=torch.tensor([7, -1, 3, 7]))
    assert_close(weights.sum(1)[1], algos.token_weights(whole, aggregation, length_norm=4).sum(1)[1])
    assert_close(weights[[0, 3]][split[[0, 3]]], algos.token_weights(whole, aggregation, length_norm=4)[0])


@pytest.mark.parametrize("name", ROW_LOSSES)
@for_random_batches
def test_preference_losses_are_the_same_for_any_split_between_pairs(name, batch):
    whole, parts = run(name, batch), [run(name, take(batch, rows)) for rows in (slice(2), slice(2, None))]
    assert_close({key: torch.cat([part[key] for part in parts]) for key in whole}, whole)


@pytest.mark.parametrize("name", MASKED)
@for_random_batches
def test_nothing_outside_the_mask_is_read(name, batch):
    clean = run(name, batch)
    for poison in (math.nan, -math.inf, 200):
        dirty = {key: x.clone() for key, x in batch.items()}
        for key in per_token(batch):
            if dirty[key].is_floating_point():
                dirty[key][~batch["mask"]] = 0 if (key, poison) == ("old_logp", 200) else poison
        assert_close(run(name, dirty), clean, rtol=0, atol=0)
    assert not any(x[~batch["mask"]].any() for x in clean.values() if x.dim() >= 2)


@pytest.mark.parametrize("shape", [(4, 5), (0, 5), (4, 0), (0, 0)], ids=str)
@pytest.mark.parametrize("name", MASKED)
def test_a_batch_without_tokens_gives_zeros(name, shape):
    batch = random_batch(0, *shape)
    batch["mask"][:] = False
    for episodes in (None, torch.arange(shape[0])):
        assert not any(x.any() for x in run(name, batch, episodes=episodes).values())


@pytest.mark.parametrize("aggregation", typing.get_args(algos.Aggregation))
@for_random_batches
def test_an_empty_row_adds_nothing_to_any_count(aggregation, batch):
    mask = batch["mask"]
    padded = algos.token_weights(torch.cat([mask, mask & False]), aggregation, length_norm=4)
    assert_close(padded[: len(mask)], algos.token_weights(mask, aggregation, length_norm=4))
    assert not algos.token_weights(mask & False, aggregation, length_norm=4).any()


@pytest.mark.parametrize("log_ratio", [-200, 200])
@pytest.mark.parametrize("name", LOSSES)
def test_a_huge_log_ratio_under_the_mask_stays_finite(name, log_ratio):
    batch = {key: x.float() if x.is_floating_point() else x for key, x in random_batch(0, 6).items()}
    for key in ["logp"] if log_ratio < 0 else ["old_logp", "ref_logp", "teacher_logp"]:
        batch[key] -= 200
    assert all(x.isfinite().all() for x in run(name, batch).values())


@pytest.mark.parametrize("name", MASKED)
def test_bfloat16_is_computed_in_float32(name):
    low = {key: x.bfloat16() if x.is_floating_point() else x for key, x in random_batch(0, 6).items()}
    expected = run(name, {key: x.float() if x.is_floating_point() else x for key, x in low.items()})
    expected = {key: x.bfloat16() if str(key).startswith("grad/") else x for key, x in expected.items()}
    assert_close(run(name, low), expected)


@pytest.mark.parametrize("name", MASKED)
def test_any_type_of_mask_will_do_and_no_input_changes(name):
    for ragged in (False, True):
        batch = random_batch(0, 6, ragged=ragged)
        expected = run(name, batch)
        assert_close(batch, random_batch(0, 6, ragged=ragged), rtol=0, atol=0)
        for dtype in (torch.int64, torch.bfloat16):
            assert_close(run(name, batch, mask=batch["mask"].to(dtype)), expected)


@pytest.mark.parametrize("name", MASKED)
def test_a_wrong_shape_names_the_argument(name):
    batch = random_batch(0, 6, 5) | {"episodes": torch.arange(6), "scores": torch.ones(6)}
    batch |= {"is_weights": batch["entropy"], "kept": batch["selected"]}
    for key in batch.keys() & inspect.signature(PUBLIC[name]).parameters.keys():
        x = batch[key]
        # Each of these would broadcast.
        wrongs = [x[None]] if key == "mask" else [x[None], x[:, :1] if x.dim() > 1 else x[:1]]
        for wrong in wrongs:
            with pytest.raises(ValueError, match=f"^{key} has the shape"):
                call(PUBLIC[name], batch, OPTIONS, {key: wrong})


@pytest.mark.parametrize(
    ("name", "options"),
    [
        ("token_weights", {"aggregation": "mean"}),
        ("token_weights", {"length_norm": None, "aggregation": "seq-mean-token-sum-norm"}),
        ("kl", {"estimator": "k4"}),
        ("gdpo", {"weights": (1.0,)}),
        ("gpg", {"count": "rows"}),
        ("clipped_loss", {"ratio_cap": 1.0}),
        ("sapo_loss", {"tau_neg": 0}),
        ("select_kl_cov", {"fraction": 0}),
        ("importance_weights", {"level": "row"}),
        ("importance_weights", {"keep_between": (2, 1)}),
        ("rejection_mask", {"rule": "seq_max_k1"}),
        ("rejection_mask", {"limit": None, "rule": "token_k2"}),
        ("rejection_mask", {"keep_between": None}),
        ("topk_distillation_loss", {"beta": 1}),
    ],
)
def test_a_wrong_option_is_named(name, options):
    with pytest.raises(ValueError, match=next(iter(options))):
        run(name, random_batch(0), **options)


@pytest.mark.parametrize("name", [*LOSSES, "kl", "token_weights", "importance_weights", "rejection_mask"])
def test_a_loss_never_waits_for_the_device(name):
    # A meta tensor has no values, so any read of one on the host fails.
    run(name, {key: x.to("meta") for key, x in random_batch(0, 6).items()})


@pytest.mark.parametrize("name", MASKED)
def test_the_number_of_operations_does_not_grow_with_the_rows(name):
    def operations(rows, tokens):
        class Counter(TorchDispatchMode):
            count = 0

            def __torch_dispatch__(self, function, types, args=(), kwargs=None):
                self.count += 1
                return function(*args, **kwargs or {})

        batch = random_batch(0, rows, tokens) | {"groups": torch.arange(rows) // 2}
        with Counter() as counter:
            run(name, batch)
        return counter.count

    assert operations(200, 16) <= operations(20, 16) + 10
    assert operations(20, 512) <= operations(20, 16) + 60


def test_the_tables_hold_functions_that_can_be_called_by_signature():
    assert algos.SELECTIONS.keys() | algos.DEFAULT_AGGREGATION.keys() <= algos.POLICY_LOSSES.keys()
    tensors = {*random_batch(0), "episodes", "is_weights", "generator"}
    for function in (*algos.ADVANTAGES.values(), *algos.POLICY_LOSSES.values(), *algos.SELECTIONS.values()):
        assert pickle.loads(pickle.dumps(function)) is PUBLIC[function.__name__]
        for name, parameter in inspect.signature(function).parameters.items():
            if parameter.kind is parameter.KEYWORD_ONLY:
                assert parameter.empty not in (parameter.default, parameter.annotation)
            else:
                assert name in tensors
