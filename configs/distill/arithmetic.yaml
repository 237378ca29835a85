# A small model learns to answer word problems as its larger sibling does, on a CPU. It needs no reward.
model:
  path: HuggingFaceTB/SmolLM2-135M-Instruct
teacher:
  path: HuggingFaceTB/SmolLM2-360M-Instruct
distill:
  top_k: 32
data:
  train: ../../examples/arithmetic/train.jsonl
  val: ../../examples/arithmetic/val.jsonl
rollout:
  backend: native
  n: 1
  max_tokens: 24
actor:
  lr: 3.0e-5
  schedule: linear
run:
  dir: ../../runs/distill
  steps: 10
  prompts_per_step: 8
  save_every: 0
