"""Does one side of a job of generate.py."""

import contextlib
import io
import json
import re
import runpy
import time
from pathlib import Path
from typing import Any

import torch
import transformers
from jobs import report


def with_treadle(job: dict[str, Any]) -> tuple[int, float]:
    """The speed is the one that the command prints, from its first request to its last recorded response."""
    app = runpy.run_path(str(Path(__file__).parent.parent / "apps/generate.py"))
    Path("prompts.jsonl").write_text("".join(json.dumps({"prompt": chat}) + "\n" for chat in job["prompts"]))
    keys = [f"model.path={job['model']}", "data.val=prompts.jsonl", "generate.to=out.jsonl"]
    keys += [
        "rollout.backend=native",
        f"rollout.n={job['samples']}",
        f"rollout.max_tokens={job['max_tokens']}",
    ]
    with contextlib.redirect_stdout(io.StringIO()) as shown:
        app["main"](keys)
    speed = float(re.findall(r"([\d,]+) tokens/s", shown.getvalue())[-1].replace(",", ""))
    rows = map(json.loads, Path("out.jsonl").read_text().splitlines())
    tokens = sum(sum(row["response_lengths"]) for row in rows)
    return tokens, tokens / speed


def with_transformers(job: dict[str, Any]) -> tuple[int, float]:
    """Batches are of prompts of similar length. A response counts up to and with its end token."""
    tokenizer = transformers.AutoTokenizer.from_pretrained(job["model"], padding_side="left")
    model: Any = transformers.AutoModelForCausalLM.from_pretrained(
        job["model"], dtype=job["dtype"], attn_implementation="sdpa"
    )
    model.to(torch.accelerator.current_accelerator(check_available=True) or "cpu")

    def lengths(prompts: list[list[int]], max_tokens: int) -> int:
        inputs = tokenizer.pad({"input_ids": prompts}, return_tensors="pt").to(model.device)
        output = model.generate(**inputs, do_sample=True, top_k=None, max_new_tokens=max_tokens)
        ends = output[:, inputs["input_ids"].shape[1] :] == tokenizer.eos_token_id
        return int((ends.cumsum(1) - ends.long() == 0).sum())

    chats = tokenizer.apply_chat_template(job["prompts"], add_generation_prompt=True, return_dict=False)
    rows = [tokens for tokens in sorted(chats, key=len) for _ in range(job["samples"])]
    torch.manual_seed(0)
    lengths(rows[:1], 2)  # warms up
    size, start = job["batch"], time.perf_counter()
    tokens = sum(lengths(rows[at : at + size], job["max_tokens"]) for at in range(0, len(rows), size))
    return tokens, time.perf_counter() - start


def main() -> None:
    job = json.loads(Path("job.json").read_text())
    tokens, seconds = (with_transformers if "batch" in job else with_treadle)(job)
    report([0, tokens], [0, seconds])


if __name__ == "__main__":
    main()
