"""The reward of the character-count task."""

import re


def compute_score(solution_str: str, ground_truth: str) -> float:
    return float(re.findall(r"\\boxed\{(\d+)\}", solution_str)[-1:] == [ground_truth])
