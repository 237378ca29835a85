"""The rewards that a config can name. Workers load this file alone, so it imports nothing of treadle."""

import re
from decimal import Decimal

__all__ = ["exact_match", "gsm8k", "last_number"]

# A minus straight after a digit or a bracket subtracts; it is not a sign.
_NUMBER = re.compile(r"(?:(?<![\w)])-)?\$?(?:(?:\d{1,3}(?:,\d{3})+(?!\d)|\d+)(?:\.\d+)?|(?<![\w.])\.\d+)")


def exact_match(solution_str: str, ground_truth: object) -> float:
    """1 if the response is the answer, or one of a list of them, apart from white space around it."""
    if isinstance(ground_truth, list):
        return max((exact_match(solution_str, answer) for answer in ground_truth), default=0.0)
    if type(ground_truth) in (int, float):
        return last_number(solution_str, ground_truth) * bool(_NUMBER.fullmatch(solution_str.strip()))
    return float(solution_str.strip() == str(ground_truth).strip())


def last_number(solution_str: str, ground_truth: object) -> float:
    """1 if the last number in the response is the last number in the answer."""
    return float(_numbers(solution_str)[-1:] == [_answer(ground_truth)])


def gsm8k(solution_str: str, ground_truth: object) -> float:
    """1 if the number after the response's last `####` is the last number in the answer."""
    _, marker, rest = solution_str.rpartition("####")
    return float(_numbers(rest)[:1] == [_answer(ground_truth)] and bool(marker))


def _answer(ground_truth: object) -> Decimal:
    if isinstance(ground_truth, float):
        return Decimal(str(ground_truth))
    if not (numbers := _numbers(str(ground_truth))):
        raise ValueError(f"the answer {ground_truth!r} holds no number")
    return numbers[-1]


def _numbers(text: str) -> list[Decimal]:
    return [
        Decimal(re.sub("[$,]", "", found)) for found in _NUMBER.findall(text.replace("\N{MINUS SIGN}", "-"))
    ]
