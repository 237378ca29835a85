"""Losses on preferences between whole responses.

In a batch of pairs, row `2i` is the chosen response and row `2i + 1` the rejected one. Terms are then
`[pairs]`: divide their sum by the pairs of the whole optimizer batch, and split only between pairs.
`h = sum(logp - ref_logp)` over a row's tokens, and only `logp` gets a gradient.
"""

import torch
import torch.nn.functional as F
from torch import Tensor

from treadle.algos.aggregation import Terms, terms
from treadle.algos.masking import check_layout, check_shape, masked, precise, row_mean


def dpo_loss(
    logp: Tensor, ref_logp: Tensor, mask: Tensor, *, beta: float = 0.1, label_smoothing: float = 0.0
) -> Terms:
    """DPO (Rafailov et al. 2023, arXiv:2305.18290): Bradley-Terry on the policy's implicit reward.

        L = -log sigmoid(beta * (h_chosen - h_rejected))

    Args:
        logp, ref_logp, mask: `[2 * pairs, tokens]`. A pair with no tokens has terms of zero.
        label_smoothing: the chance that a pair is labelled the wrong way round.
    """
    mask, logp, ref_logp = masked(mask, logp=logp, ref_logp=ref_logp.detach())
    chosen, rejected = _pairs(beta * (logp - ref_logp).sum(1), "logp")
    margin = chosen - rejected
    loss = -(1 - label_smoothing) * F.logsigmoid(margin) - label_smoothing * F.logsigmoid(-margin)
    return _pair_terms(loss, chosen, rejected, mask.any(1))


def ipo_loss(
    logp: Tensor, ref_logp: Tensor, mask: Tensor, *, beta: float = 0.1, average: bool = False
) -> Terms:
    """IPO (Azar et al. 2023, arXiv:2310.12036): aims at a fixed margin, where DPO's grows without end.

        L = (h_chosen - h_rejected - 1 / (2 * beta))^2

    Args:
        logp, ref_logp, mask: `[2 * pairs, tokens]`. A pair with no tokens has terms of zero.
        average: takes `h` as the mean over a row's tokens, not the sum.
    """
    if beta <= 0:
        raise ValueError(f"beta is {beta}, but must be positive")
    mask, logp, ref_logp = masked(mask, logp=logp, ref_logp=ref_logp.detach())
    log_ratio = row_mean(logp - ref_logp, mask) if average else logp - ref_logp
    chosen, rejected = _pairs(log_ratio.sum(1), "logp")
    loss = (chosen - rejected - 1 / (2 * beta)).square()
    return _pair_terms(loss, beta * chosen, beta * rejected, mask.any(1))


def sppo_loss(logp: Tensor, ref_logp: Tensor, mask: Tensor, win_rates: Tensor, *, eta: float = 1.0) -> Terms:
    """SPPO (Wu et al. 2024, arXiv:2405.00675): needs no pairs, so its terms are `[rows]`.

        L = (h - eta * (win_rate - 1/2))^2

    Args:
        logp, ref_logp, mask: `[rows, tokens]`. The reference is the policy that sampled the rows.
        win_rates: `[rows]`, the chance that each beats another sample; 1 and 0 for a labelled pair.
    """
    mask, logp, ref_logp = masked(mask, logp=logp, ref_logp=ref_logp.detach())
    check_shape(mask.shape[:1], "[rows]", win_rates=win_rates)
    present = mask.any(1)
    log_ratio = (logp - ref_logp).sum(1)
    target = eta * (precise(win_rates.detach()) - 0.5).where(present, 0)
    return terms((log_ratio - target).square(), present, log_ratio=log_ratio)


def bradley_terry_loss(scores: Tensor, *, margin: float = 0.0, center_coef: float = 0.0) -> Terms:
    """The loss of a reward model (Bradley and Terry 1952).

        L = -log sigmoid(s_chosen - s_rejected - margin) + center_coef * (s_chosen + s_rejected)^2

    Args:
        scores: `[2 * pairs]`.
        center_coef: keeps scores near zero, as the first term fixes only their differences.
    """
    check_layout("[rows]", scores=scores)
    chosen, rejected = _pairs(precise(scores), "scores")
    loss = -F.logsigmoid(chosen - rejected - margin) + center_coef * (chosen + rejected).square()
    return _pair_terms(loss, chosen, rejected, torch.ones_like(scores, dtype=torch.bool))


def _pairs(values: Tensor, name: str) -> tuple[Tensor, Tensor]:
    if len(values) % 2:
        raise ValueError(f"{name} has {len(values)} rows, but must have a chosen and a rejected one in turn")
    return values[0::2], values[1::2]


def _pair_terms(loss: Tensor, chosen: Tensor, rejected: Tensor, present: Tensor) -> Terms:
    return terms(
        loss,
        present[0::2] | present[1::2],
        accuracy=chosen > rejected,
        margin=chosen - rejected,
        chosen_reward=chosen,
        rejected_reward=rejected,
    )
