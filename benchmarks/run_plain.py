"""The side of plain scripts on transformers and datasets."""

from pathlib import Path
from typing import Any

import datasets
import sides
import torch
import transformers
import transformers.modeling_utils
import workloads


def generate(path: str, dtype: str, samples: int, max_tokens: int, batch: int) -> int:
    """Batches are of prompts of similar length. It counts each response up to and with its end token."""
    tokenizer = transformers.AutoTokenizer.from_pretrained(path, padding_side="left")
    model: Any = transformers.AutoModelForCausalLM.from_pretrained(
        path, dtype=dtype, attn_implementation="sdpa"
    )
    model.to(torch.accelerator.current_accelerator(check_available=True) or "cpu")
    chats = [row["prompt"] for row in workloads.read(Path("rows.jsonl"))]
    prompts = tokenizer.apply_chat_template(chats, add_generation_prompt=True, return_dict=False)
    rows, count = [tokens for tokens in sorted(prompts, key=len) for _ in range(samples)], 0
    torch.manual_seed(0)
    for at in range(0, len(rows), batch):
        inputs = tokenizer.pad({"input_ids": rows[at : at + batch]}, return_tensors="pt").to(model.device)
        output = model.generate(**inputs, do_sample=True, top_k=None, max_new_tokens=max_tokens)
        ends = output[:, inputs["input_ids"].shape[1] :] == tokenizer.eos_token_id
        count += int((ends.cumsum(1) - ends.long() == 0).sum())
    return count


def load(file: str, model: str | None = None, max_tokens: int = 0) -> None:
    """With a `model`, it also loads that, and drops the prompts that are too long."""
    form = "parquet" if file.endswith(".parquet") else "json"
    data = datasets.load_dataset(form, data_files=file, split="train", cache_dir="cache")
    if model:
        transformers.AutoModelForCausalLM.from_pretrained(model)
        tokenizer = transformers.AutoTokenizer.from_pretrained(model)

        def fit(chats: list[Any]) -> list[bool]:
            rows = tokenizer.apply_chat_template(chats, add_generation_prompt=True, return_dict=False)
            return [len(row) <= max_tokens for row in rows]

        data = data.filter(fit, input_columns="prompt", batched=True)
    data.shuffle(0)[0]


def resave(path: str) -> None:
    transformers.AutoModelForCausalLM.from_pretrained(path, dtype="float32").save_pretrained("model")
    transformers.AutoTokenizer.from_pretrained(path).save_pretrained("model")


if __name__ == "__main__":
    sides.serve(globals())
