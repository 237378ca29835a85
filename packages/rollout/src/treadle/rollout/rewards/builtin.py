"""The rewards that a config can name. Workers load this file alone, so it imports nothing of treadle."""

import functools
import json
import re
from collections.abc import Callable
from decimal import Decimal
from fractions import Fraction
from typing import Any

__all__ = [
    "exact_match",
    "gsm8k",
    "last_number",
    "math_verify",
    "multiple_choice",
    "reasoning_gym",
    "regex_format",
]

# A minus straight after a digit or a bracket subtracts; it is not a sign.
_NUMBER = re.compile(r"(?:(?<![\w)])-)?\$?(?:(?:\d{1,3}(?:,\d{3})+(?!\d)|\d+)(?:\.\d+)?|(?<![\w.])\.\d+)")
# A letter after "answer" or in a box, or else one that is all of the response or starts it as "B)" does.
_STATED_CHOICE = re.compile(
    r"(?:(?i:\banswer(?:\W+(?:is|would be|option|choice)\b)*)|\\boxed)"
    r"(?:\W|\\text\w*)*([A-Z])\b(?!'|(?<=[AI]) (?!is|because)[a-z])"
)
_BARE_CHOICE = re.compile(r"\W*([A-Z])(?:\W*$|[).:]\s)")


class _Graded(float):
    """A score, with the answer that was found in the response, in one spelling. It is empty for none."""

    pred: str


def _graded(score: float, pred: object) -> float:
    graded = _Graded(score)
    graded.pred = "" if pred is None else str(pred)
    return graded


def exact_match(solution_str: str, ground_truth: object) -> float:
    """1 if the response is the answer, or one of a list of them, apart from white space around it."""
    if isinstance(ground_truth, list):
        return max((exact_match(solution_str, answer) for answer in ground_truth), default=0.0)
    text = solution_str.strip()
    if type(ground_truth) in (int, float):
        return _same_number(_numbers(text)[-1:] if _NUMBER.fullmatch(text) else [], ground_truth)
    return _graded(text == str(ground_truth).strip(), text)


def last_number(solution_str: str, ground_truth: object) -> float:
    """1 if the last number in the response is the last number in the answer."""
    return _same_number(_numbers(solution_str)[-1:], ground_truth)


def gsm8k(solution_str: str, ground_truth: object) -> float:
    """1 if the number after the response's last `####` is the last number in the answer."""
    _, marker, rest = solution_str.rpartition("####")
    return _same_number(_numbers(rest)[:1] if marker else [], ground_truth)


def math_verify(solution_str: str, ground_truth: object) -> float:
    """1 if the final answer equals the answer, or one of a list of them, as Math-Verify reads them."""
    from math_verify import parse, verify

    answers = [str(answer) for answer in (ground_truth if isinstance(ground_truth, list) else [ground_truth])]
    marked = [text if re.search(r"\\boxed|(?<!\\)\$.+\$", text) else rf"\boxed{{{text}}}" for text in answers]
    if not (expected := [found for text in marked for found in parse(text)]):
        raise ValueError(f"the answer {ground_truth!r} cannot be read as maths")
    found = parse(_after_reasoning(solution_str))
    return _graded(verify(expected, found), _spelling(found[0]) if found else None)


def multiple_choice(solution_str: str, ground_truth: object) -> float:
    """1 if the last letter that the response gives as its answer is right. An answer of 0 means A."""
    right = str(ground_truth).strip("(). ").upper()
    if index := re.fullmatch(r"(\d\d?)(\.0)?", right):  # a CSV file gives text, and pandas may give a float
        right = chr(ord("A") + int(index[1]))
    if not re.fullmatch("[A-Z]", right):
        raise ValueError(f"the answer {ground_truth!r} is no letter and no index")
    text = _after_reasoning(solution_str)
    stated, bare = _STATED_CHOICE.findall(text), _BARE_CHOICE.match(text)
    chosen = stated[-1] if stated else bare and bare[1]
    return _graded(chosen == right, chosen)


def regex_format(solution_str: str, pattern: str) -> float:
    """1 if `pattern` matches the whole response, apart from white space around it. A dot matches any line."""
    return float(bool(re.fullmatch(pattern, solution_str.strip(), re.DOTALL)))


def reasoning_gym(solution_str: str, extra_info: dict[str, Any], ground_truth: object = None) -> float:
    """What a Reasoning Gym task gives the last `<answer>`, or else the whole response.

    `extra_info["metadata"]` is that of the task's entry, as it is or as JSON.
    """
    metadata = extra_info["metadata"]
    metadata = json.loads(metadata) if isinstance(metadata, str) else metadata
    text = _after_reasoning(solution_str)
    answer = text.rpartition("<answer>")[2].partition("</answer>")[0].strip()
    entry = {"answer": ground_truth, "metadata": metadata}
    return _graded(_gym_scorer(metadata["source_dataset"])(answer, entry), answer * ("<answer>" in text))


@functools.cache
def _gym_scorer(task: str) -> Callable[..., float]:
    from reasoning_gym import get_score_answer_fn

    return get_score_answer_fn(task)


def _after_reasoning(text: str) -> str:
    return text.rpartition("</think>")[2]


def _same_number(found: list[Decimal], ground_truth: object) -> float:
    """`found` has one number or none."""
    digits = f"{found[0]:f}" if found else ""
    return _graded(
        found == [_answer(ground_truth)], digits.rstrip("0").rstrip(".") if "." in digits else digits
    )


def _spelling(expression: Any) -> str:
    """0.5 and 2/4 are both 1/2. It is empty for what SymPy cannot print, which must not fail the score."""
    from math_verify.errors import TimeoutException
    from math_verify.utils import timeout

    try:
        text = timeout(1)(str)(expression)  # to sort a sum, SymPy evaluates its terms
        return str(Fraction(text)) if re.fullmatch(r"-?\d+[./]\d+", text) else text
    except (Exception, TimeoutException):
        return ""


def _answer(ground_truth: object) -> Decimal:
    if isinstance(ground_truth, float):
        return Decimal(str(ground_truth))
    if not (numbers := _numbers(str(ground_truth))):
        raise ValueError(f"the answer {ground_truth!r} holds no number")
    return numbers[-1]


def _numbers(text: str) -> list[Decimal]:
    text = text.replace("\N{MINUS SIGN}", "-").replace("{,}", ",").replace("\\$", "$")
    return [Decimal(re.sub("[$,]", "", found)) for found in _NUMBER.findall(text)]
