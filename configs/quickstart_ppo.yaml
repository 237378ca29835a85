# The quickstart's task, learned by PPO with a critic.
model:
  path: HuggingFaceTB/SmolLM2-135M-Instruct
data:
  train: ../examples/arithmetic/train.jsonl
  val: ../examples/arithmetic/val.jsonl
reward:
  function: last_number
rollout:
  backend: native
  n: 3
  max_tokens: 24
  temperature: 0.8
algorithm:
  advantage: gae
actor:
  lr: 2.0e-5
  schedule: linear
critic:
  lr: 1.0e-4
run:
  dir: ../runs/quickstart_ppo
  steps: 26
  prompts_per_step: 16
  eval_every: 13
  save_every: 0
