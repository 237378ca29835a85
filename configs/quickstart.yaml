# GRPO teaches a small model one-step word problems, in a few minutes on a CPU.
model:
  path: HuggingFaceTB/SmolLM2-135M-Instruct
data:
  train: ../examples/arithmetic/train.jsonl
  val: ../examples/arithmetic/val.jsonl
reward:
  function: last_number
rollout:
  backend: native
  n: 8
  max_tokens: 24
  temperature: 0.8
actor:
  lr: 2.0e-5
  schedule: linear
run:
  dir: ../runs/quickstart
  steps: 22
  prompts_per_step: 8
  eval_every: 11
  save_every: 0
