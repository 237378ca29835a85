# GRPO then teaches it to count right. run.sh names the model, the data and the folder.
reward:
  function: score.py:compute_score
rollout:
  backend: native
  n: 8
  max_tokens: 112
actor:
  lr: 2.0e-5
  schedule: linear
run:
  steps: 20
  prompts_per_step: 4
  eval_every: 10
  save_every: 0
