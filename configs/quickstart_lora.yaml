# The quickstart, training only an adapter. It needs treadle[lora].
model:
  path: HuggingFaceTB/SmolLM2-135M-Instruct
  lora_rank: 8
  lora_alpha: 32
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
  lr: 5.0e-4
  schedule: linear
run:
  dir: ../runs/quickstart_lora
  steps: 22
  prompts_per_step: 8
  eval_every: 11
  save_every: 0
