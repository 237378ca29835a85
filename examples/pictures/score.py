"""The reward of the picture task."""

import re

COLOURS = "red|green|blue|yellow|black|white|orange|purple|pink|brown|grey|gray"


def colour(solution_str: str, ground_truth: str) -> dict[str, float]:
    """1 if the right colour is the only one that the response names."""
    named = set(re.findall(rf"\b(?:{COLOURS})\b", solution_str.lower()))
    return {"score": float(named == {ground_truth}), "names_one": float(len(named) == 1)}
