"""Does one side of a job of finetuning.py."""

import asyncio
import itertools
import json
import runpy
import time
from pathlib import Path
from typing import Any

import torch
import transformers
from jobs import report
from workloads import LEARNING_RATE


def with_treadle(job: dict[str, Any], steps: int) -> list[float]:
    from run_treadle import first_steps

    from treadle import trainer

    app = runpy.run_path(str(Path(__file__).parent.parent / f"apps/{job['app']}.py"))
    Path("rows.jsonl").write_text("".join(json.dumps(row) + "\n" for row in job["rows"]))
    keys = [
        f"model.path={job['model']}",
        "data.train=rows.jsonl",
        "data.shuffle=false",
        f"actor.lr={LEARNING_RATE}",
    ]
    keys += ["run.dir=run", f"run.prompts_per_step={job['size']}", f"run.steps={steps + 1}"]
    training = app["train"](trainer.load_config(app["Config"], None, keys))
    return [step["timing_s/step"] for step in asyncio.run(first_steps(training, steps))]


def with_trl(job: dict[str, Any], steps: int) -> list[float]:
    import datasets
    import trl

    marks: list[float] = []

    class Clock(transformers.TrainerCallback):
        def on_step_end(self, *_: Any, **__: Any) -> None:
            if torch.cuda.is_available():
                torch.cuda.synchronize()
            marks.append(time.perf_counter())

    rows, _, flat = job["trl"].partition(",")
    sft = job["app"] == "sft"
    config = (trl.SFTConfig if sft else trl.DPOConfig)(
        output_dir="run",
        model_init_kwargs={"dtype": job["dtype"], "attn_implementation": "sdpa"},
        use_cpu=not torch.cuda.is_available(),
        bf16=False,  # no autocast: the weights are already in the precision of compute
        gradient_checkpointing=False,
        per_device_train_batch_size=int(rows),
        gradient_accumulation_steps=job["size"] // int(rows),
        padding_free=bool(flat),
        max_length=None,
        learning_rate=LEARNING_RATE,
        max_steps=steps,
        train_sampling_strategy="sequential",
        save_strategy="no",
        report_to="none",
        disable_tqdm=True,
        **({"assistant_only_loss": True} if sft else {}),
    )
    data = datasets.Dataset.from_list(job["rows"])
    (trl.SFTTrainer if sft else trl.DPOTrainer)(
        job["model"], args=config, train_dataset=data, callbacks=[Clock()]
    ).train()
    return [0, *(end - start for start, end in itertools.pairwise(marks))]


def main() -> None:
    job = json.loads(Path("job.json").read_text())
    tokenizer, size = transformers.AutoTokenizer.from_pretrained(job["model"]), job["size"]

    def tokens(row: dict[str, Any]) -> int:
        chats = (
            [row["messages"]]
            if "messages" in row
            else [row["prompt"] + row[side] for side in ("chosen", "rejected")]
        )
        return sum(map(len, tokenizer.apply_chat_template(chats, return_dict=False)))

    counts = [
        sum(map(tokens, job["rows"][start : start + size])) for start in range(0, len(job["rows"]), size)
    ]
    report([*map(float, counts)], (with_trl if "trl" in job else with_treadle)(job, len(counts)))


if __name__ == "__main__":
    main()
