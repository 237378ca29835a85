"""The figures of one prompt, and their mean over prompts with its confidence interval."""

import math
import statistics
from collections import defaultdict
from collections.abc import Sequence


def pass_at(k: int, samples: int, right: int) -> float:
    """The share of all sets of `k` samples that hold a right one: unbiased for pass@k (arXiv:2107.03374).

    pass@k = 1 - C(samples - right, k) / C(samples, k)
    """
    return 1 - math.comb(samples - right, k) / math.comb(samples, k)


def majority(answers: Sequence[str | None], right: Sequence[bool]) -> float:
    """The chance that the most common answer is right, if a tie is broken at random.

    A response without an answer has no vote, and a prompt without votes is wrong.
    """
    votes = defaultdict(list)
    for answer, is_right in zip(answers, right, strict=True):
        if answer:
            votes[answer].append(is_right)
    most = max(map(len, votes.values()), default=0)
    winners = [is_right for voters in votes.values() if len(voters) == most for is_right in voters]
    return statistics.fmean(winners) if winners else 0.0


class Mean:
    """Of one value for each prompt. It takes the same memory for any number of them."""

    def __init__(self) -> None:
        self.count = 0
        self._sum = self._centre = self._squares = 0.0  # the last two as Welford updates them
        self._least, self._most = math.inf, -math.inf

    def add(self, value: float) -> None:
        self.count += 1
        self._sum += value
        gap = value - self._centre
        self._centre += gap / self.count
        self._squares += gap * (value - self._centre)
        self._least, self._most = min(self._least, value), max(self._most, value)

    @property
    def value(self) -> float:
        return self._sum / self.count

    def interval(self, confidence: float) -> tuple[float, float]:
        """The normal interval, after z^2 / 2 made-up prompts are added at each end of the range.

        For values of 0 and 1 that is Agresti and Coull's. Unlike the plain one, it keeps its coverage with
        few prompts, and when nearly all are right or wrong. The range is 0 to 1, or if some value is outside
        that, the range of the values.
        """
        z = statistics.NormalDist().inv_cdf((1 + confidence) / 2)
        is_share = self._least >= 0 and self._most <= 1
        ends = (0.0, 1.0) if is_share else (self._least, self._most)
        weight, count = z * z / 2, self.count + z * z
        centre = (self._sum + weight * sum(ends)) / count
        squares = self._squares + self.count * (self.value - centre) ** 2
        squares += weight * sum((end - centre) ** 2 for end in ends)
        half = z * math.sqrt(squares) / count
        low, high = centre - half, centre + half
        return (max(low, 0.0), min(high, 1.0)) if is_share else (low, high)
