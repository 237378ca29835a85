"""Draws the next token of each job from its logits."""

from collections.abc import Sequence

import torch
import torch.nn.functional as F
from torch import Tensor

from treadle.rollout.job import Job

# Top-p nearly always ends within this many tokens, which spares the CPU a sort of the vocabulary.
_SHORTLIST = 512
_STRETCH = 256  # tokens whose probabilities are summed together


def draw(logits: Tensor, jobs: Sequence[Job]) -> tuple[list[int], list[float]]:
    """A token for each job, and its log-prob. Each job's own random number picks it."""
    vocabulary = logits.shape[1]
    settings = [job.sampling for job in jobs]
    ks = [min(s.top_k or vocabulary, vocabulary) if s.temperature else 1 for s in settings]
    table = [
        (s.temperature or 1.0, s.top_p, k, 1 - job.random.random())
        for job, s, k in zip(jobs, settings, ks, strict=True)
    ]
    temperature, top_p, top_k, chance = torch.tensor(table).to(logits.device, non_blocking=True).split(1, 1)
    plain = logits.dtype == torch.float32 and all(row[0] == 1 for row in table)
    probs = (logits if plain else logits / temperature).softmax(-1)

    cut = [row for row, s in enumerate(settings) if s.top_p < 1 or ks[row] < vocabulary]
    ids = (
        _pick_among_all(probs, chance) if len(cut) < len(jobs) else torch.empty_like(chance, dtype=torch.long)
    )
    if cut:
        rows = slice(None) if len(cut) == len(jobs) else torch.tensor(cut, device=logits.device)
        widest = max(ks[row] for row in cut)
        ids[rows] = _pick_among_likeliest(probs[rows], top_k[rows], top_p[rows], chance[rows], widest)
    chosen, logp = torch.cat([ids, probs.gather(1, ids).log()], 1).T.cpu()  # ids fit float32 exactly
    if not logp.isfinite().all():
        raise FloatingPointError("the model's logits are not finite")
    return chosen.long().tolist(), logp.tolist()


def _pick(cumulative: Tensor, chance: Tensor) -> Tensor:
    """Inverts a cumulative distribution. `chance` is in (0, 1], so a zero is never picked."""
    return torch.searchsorted(cumulative, chance * cumulative[:, -1:]).clamp_(max=cumulative.shape[1] - 1)


def _pick_among_all(probs: Tensor, chance: Tensor) -> Tensor:
    """`_pick`, first of a stretch of tokens and then within it, since a running sum is slow."""
    vocabulary = probs.shape[1]
    whole, rest = probs.tensor_split([vocabulary - vocabulary % _STRETCH], 1)
    masses = torch.cat([whole.unflatten(1, (vocabulary // _STRETCH, _STRETCH)).sum(2), rest.sum(1, True)], 1)
    cumulative = masses.cumsum(1)
    stretch, bounds = _pick(cumulative, chance), F.pad(cumulative, (1, 0))
    low, high = bounds.gather(1, stretch), bounds.gather(1, stretch + 1)
    ids = stretch * _STRETCH + torch.arange(_STRETCH, device=probs.device)
    held = ids.clamp(max=vocabulary - 1)
    within = (chance * bounds[:, -1:] - low) / (high - low)
    return held.gather(1, _pick(probs.gather(1, held).where(ids == held, 0).cumsum(1), within))


def _pick_among_likeliest(probs: Tensor, top_k: Tensor, top_p: Tensor, chance: Tensor, widest: int) -> Tensor:
    """Keeps the top k, then the fewest of those that reach `top_p` of their mass."""
    vocabulary = probs.shape[1]
    for width in (min(widest, _SHORTLIST), widest):
        likeliest, ids = probs.topk(width)
        likeliest = likeliest.where(torch.arange(width, device=probs.device) < top_k, 0)
        cumulative = likeliest.cumsum(-1)
        needed = top_p * cumulative[:, -1:].where(top_k < vocabulary, 1)
        if (
            width == widest
            or ((top_k <= width) | ((top_k == vocabulary) & (cumulative[:, -1:] >= needed))).all()
        ):
            break
    return ids.gather(1, _pick(likeliest.where(cumulative - likeliest < needed, 0).cumsum(1), chance))
