"""Keeps a terminal from obeying the text that it is shown."""

import re

# Control characters other than tab and newline, those that reorder text, and halves of surrogate pairs.
_ACTIVE = re.compile(r"[\x00-\x08\x0b-\x1f\x7f-\x9f\u202a-\u202e\u2066-\u2069\ud800-\udfff]")


def as_text(message: str) -> str:
    return _ACTIVE.sub(lambda found: ascii(found[0])[1:-1], message)
