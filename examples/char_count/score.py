"""The reward of the character-count task."""

import re


def compute_score(solution_str: str, ground_truth: str) -> dict[str, object]:
    """A near miss earns something, so that a group in which all are wrong still has a best."""
    boxes = re.findall(r"\\boxed\{(\d{1,9})\}", solution_str)
    if not boxes:
        return {"score": 0.0, "correct": 0.0}
    error = abs(int(boxes[-1]) - int(ground_truth))
    return {"score": 1 / (1 + error), "correct": float(not error), "pred": boxes[-1]}
