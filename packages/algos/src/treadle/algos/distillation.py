"""Losses that move a student `q` towards a teacher `p`, as a term for each token."""

import math
from typing import Literal

import torch
from torch import Tensor

from treadle.algos.aggregation import Terms, terms
from treadle.algos.divergence import Estimator, kl
from treadle.algos.masking import check_choice, check_layout, check_shape, masked, precise

Divergence = Literal["forward", "reverse", "jsd"]
Tail = Literal["lump", "renormalize", "drop"]


def distillation_loss(
    logp: Tensor, teacher_logp: Tensor, mask: Tensor, *, estimator: Estimator = "k1+"
) -> Terms:
    """On-policy distillation (Agarwal et al. 2023, arXiv:2306.13649), from the sampled tokens alone.

        L = KL(q || p), as `kl` estimates it

    The default has the policy gradient of the reward `teacher_logp - logp`. Plain `k1` would not do: its
    gradient does not depend on the teacher.

    Args:
        logp, teacher_logp, mask: `[rows, tokens]`, for tokens that the student sampled.
    """
    mask, logp, teacher_logp = masked(mask, logp=logp, teacher_logp=teacher_logp)
    return terms(kl(logp, teacher_logp, mask, estimator), mask, teacher_kl=logp - teacher_logp)


def topk_distillation_loss(
    topk_logp: Tensor,
    teacher_topk_logp: Tensor,
    mask: Tensor,
    *,
    divergence: Divergence = "forward",
    beta: float = 0.5,
    tail: Tail = "lump",
) -> Terms:
    """Distillation on `k` candidates for each token (Agarwal et al. 2023, arXiv:2306.13649).

        forward = KL(p || q)        reverse = KL(q || p)
        jsd = beta * KL(p || m) + (1 - beta) * KL(q || m),    m = beta * p + (1 - beta) * q

    Args:
        topk_logp, teacher_topk_logp: `[rows, tokens, k]`: log-probs over the whole vocabulary, read at the
            same ids, usually the teacher's top `k`. Both are -inf for a candidate that is only padding.
        mask: `[rows, tokens]`.
        tail: what becomes of the rest of the vocabulary. `lump` makes it one more candidate, which gives
            a lower bound on the full divergence. `renormalize` compares the shares within the `k`. `drop`
            leaves it out, as verl does, and the result may then be negative.
    """
    check_choice(Divergence, divergence=divergence)
    check_choice(Tail, tail=tail)
    if not 0 < beta < 1:
        raise ValueError(f"beta is {beta}, but must be between 0 and 1")
    (mask,) = masked(mask)
    check_layout("[rows, tokens, k]", topk_logp=topk_logp)
    shape = (*mask.shape, topk_logp.shape[2])
    check_shape(shape, "[rows, tokens, k]", topk_logp=topk_logp, teacher_topk_logp=teacher_topk_logp)

    log_q, student_mass = _candidates(topk_logp, mask, tail)
    log_p, teacher_mass = _candidates(teacher_topk_logp.detach(), mask, tail)
    match divergence:
        case "forward":
            loss = _kl(log_p, log_q)
        case "reverse":
            loss = _kl(log_q, log_p)
        case "jsd":
            log_m = torch.logaddexp(log_p + math.log(beta), log_q + math.log(1 - beta))
            loss = beta * _kl(log_p, log_m) + (1 - beta) * _kl(log_q, log_m)
    return terms(loss, mask, student_mass=student_mass, teacher_mass=teacher_mass)


def _candidates(logp: Tensor, mask: Tensor, tail: Tail) -> tuple[Tensor, Tensor]:
    """Finite log-probs with the tail dealt with, and the `[rows, tokens]` probability that the `k` hold."""
    logp = precise(logp).where(mask[..., None], 0).clamp(min=-80)
    log_mass = logp.logsumexp(2, keepdim=True)
    if tail == "lump":
        rest = (-log_mass.expm1()).clamp(min=1e-6)  # Less than this is rounding error.
        logp = torch.cat([logp, rest.log()], 2)
    elif tail == "renormalize":
        logp = logp - log_mass
    return logp, log_mass[..., 0].exp()


def _kl(log_p: Tensor, log_q: Tensor) -> Tensor:
    return (log_p.exp() * (log_p - log_q)).sum(2)
