"""Does a `Job` with TRL's GRPOTrainer, at its fastest settings."""

import time
from typing import Any

import torch
from datasets import Dataset
from jobs import Job, report
from transformers import TrainerCallback
from trl import GRPOConfig, GRPOTrainer
from workloads import LEARNING_RATE, hash_reward


def main() -> None:
    job = Job.receive()
    tokens: list[float] = []
    seconds: list[float] = []

    class Clock(TrainerCallback):
        def on_step_begin(self, *_: Any, **__: Any) -> None:
            tokens.append(0)
            seconds.append(-time.perf_counter())

        def on_step_end(self, *_: Any, **__: Any) -> None:
            if torch.cuda.is_available():
                torch.cuda.synchronize()
            seconds[-1] += time.perf_counter()

    def reward(completions: list[Any], completion_ids: list[list[int]], **_: Any) -> list[float]:
        tokens[-1] += sum(map(len, completion_ids))
        return [hash_reward(text if isinstance(text, str) else text[0]["content"]) for text in completions]

    config = GRPOConfig(
        output_dir="run",
        model_init_kwargs={"dtype": job.dtype, "attn_implementation": "sdpa"},
        use_cpu=not torch.cuda.is_available(),
        bf16=False,  # no autocast: the weights are already in the precision of compute
        gradient_checkpointing=False,
        per_device_train_batch_size=job.trl_micro_batch,
        gradient_accumulation_steps=job.prompts_per_step * job.samples // job.trl_micro_batch,
        num_generations=job.samples,
        max_completion_length=job.max_tokens,
        temperature=1.0,
        beta=0.0,
        learning_rate=LEARNING_RATE,
        lr_scheduler_type="constant",
        max_steps=job.steps,
        shuffle_dataset=False,
        save_strategy="no",
        report_to="none",
        disable_tqdm=True,
    )
    data = Dataset.from_dict({"prompt": job.prompts})
    GRPOTrainer(job.model, reward, config, data, callbacks=[Clock()]).train()
    report(tokens, seconds)


if __name__ == "__main__":
    main()
