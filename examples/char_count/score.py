"""The reward of the character-count task."""

import re


def compute_score(solution_str: str, ground_truth: str) -> dict[str, object]:
    boxes = re.findall(r"\\boxed\{(\d+)\}", solution_str)
    return {"score": float(boxes[-1:] == [ground_truth]), "pred": "".join(boxes[-1:])}
