"""An agent on the official OpenAI client. A model writes a word problem as a sum, and it works that out."""

import re
from typing import Any

from openai import DefaultHttpxClient, OpenAI

HTTP = DefaultHttpxClient()  # shared, since making one loads the system's certificates
BRIEF = [
    {"role": "system", "content": "Write the problem as a sum, and nothing else."},
    {"role": "user", "content": "Sam has 9 hats and sells 4. How many hats does Sam have now?"},
    {"role": "assistant", "content": "9 - 4"},
    {"role": "user", "content": "Eve has 12 cups and is given 3. How many cups does Eve have now?"},
    {"role": "assistant", "content": "12 + 3"},
]


def solve(client: OpenAI, question: str) -> tuple[int | None, int]:
    """The answer, and how many tries it took."""
    messages: list[Any] = [*BRIEF, {"role": "user", "content": question}]
    for tries in (1, 2):
        reply = (
            client.chat.completions.create(model="any", messages=messages, max_tokens=10).choices[0].message
        )
        if found := re.fullmatch(r"(\d+) ?([-+]) ?(\d+)", (reply.content or "").strip()):
            return int(found[1]) + int(found[2] + found[3]), tries
        messages += [reply, {"role": "user", "content": "Only the sum, please."}]
    return None, 2


def run(base_url: str, api_key: str, messages: list[dict], ground_truth: str) -> dict[str, float]:
    """All that training adds: point the agent at the episode's URL, and say how well it did."""
    client = OpenAI(base_url=base_url, api_key=api_key, http_client=HTTP)
    answer, tries = solve(client, messages[-1]["content"])
    return {"score": (str(answer) == ground_truth) / tries, "tries": tries}
