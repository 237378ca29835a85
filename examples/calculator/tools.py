"""A tool is a typed function. The model is shown its name, its docstring and its parameters."""

import operator
import re

OPERATORS = {"+": operator.add, "-": operator.sub, "*": operator.mul}


def calculator(expression: str) -> int:
    """Adds, subtracts or multiplies two numbers."""
    if not (parts := re.fullmatch(r"\s*(\d+)\s*([-+*])\s*(\d+)\s*", expression)):
        raise ValueError("write it like 12 * 34")
    return OPERATORS[parts[2]](int(parts[1]), int(parts[3]))
