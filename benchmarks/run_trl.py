"""TRL's side: its trainers at their fastest settings. They record each step as treadle does."""

import json
import time
from pathlib import Path
from typing import Any

import datasets
import sides
import torch
import transformers
import trl
import workloads

TRAINERS = {
    "ppo": "GRPO",
    "distill": "Distillation",
    "sft": "SFT",
    "dpo": "DPO",
    "reward_model": "Reward",
}


class Clock(transformers.TrainerCallback):
    def on_train_begin(self, *_: Any, **__: Any) -> None:
        self.began = time.perf_counter()

    def on_log(self, _: Any, state: Any, *__: Any, logs: dict[str, Any], **___: Any) -> None:
        if "loss" not in logs:  # the summary at the end
            return
        if torch.cuda.is_available():
            torch.cuda.synchronize()
        line = {"step": state.global_step, "timing_s/step": time.perf_counter() - self.began}
        line["response_length/mean"] = logs.get("completions/mean_length")
        with Path("run/metrics.jsonl").open("a") as file:
            print(json.dumps(line), file=file)
        self.began = time.perf_counter()


def reward(completions: list[Any], **_: Any) -> list[float]:
    return [workloads.hash_reward(c if isinstance(c, str) else c[0]["content"]) for c in completions]


def train(app: str, model: str, dtype: str, rows: int, batch: str, steps: int, options: Any) -> None:
    """Does the work of treadle's `app`, with `rows` in a step and `batch` in a pass: `4`, or `4,flat`."""
    micro_batch, _, flat = batch.partition(",")
    loading = {"dtype": dtype, "attn_implementation": "sdpa"}
    data, given = datasets.Dataset.from_list(workloads.read(Path("rows.jsonl"))), {}
    if "images" in data.column_names:
        data = data.cast_column("images", datasets.List(datasets.Image()))
    if app in ("ppo", "distill"):
        options |= {"temperature": 1.0, "shuffle_dataset": False}
    else:
        options |= {"max_length": None, "train_sampling_strategy": "sequential"}
    if app == "ppo":
        given["reward_funcs"] = reward
    if app == "sft":
        options |= {"assistant_only_loss": True, "padding_free": bool(flat)}
    if teacher := options.pop("teacher", None):
        given["teacher_model"], options["teacher_model_init_kwargs"] = teacher, dict(loading)
    if rank := options.pop("lora_rank", None):
        import peft

        given["peft_config"] = peft.LoraConfig(r=rank, lora_alpha=rank, target_modules="all-linear")
    config = getattr(trl, f"{TRAINERS[app]}Config")(
        output_dir="run",
        model_init_kwargs=loading,
        use_cpu=not torch.cuda.is_available(),
        bf16=False,  # no autocast: the weights are already in the precision of compute
        gradient_checkpointing=False,
        per_device_train_batch_size=int(micro_batch),
        gradient_accumulation_steps=rows // int(micro_batch),
        learning_rate=workloads.LEARNING_RATE,
        lr_scheduler_type="constant",
        max_steps=steps,
        logging_steps=1,
        save_strategy="no",
        report_to="none",
        disable_tqdm=True,
        **options,
    )
    trainer = getattr(trl, f"{TRAINERS[app]}Trainer")
    trainer(model, args=config, train_dataset=data, callbacks=[Clock()], **given).train()


if __name__ == "__main__":
    trl.GRPOTrainer  # noqa: B018, for its imports
    sides.serve(globals())
