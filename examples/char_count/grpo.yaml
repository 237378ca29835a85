# GRPO then finds that working the answer out pays. run.sh names the model, the data and the folder.
reward:
  function: score.py:compute_score
rollout:
  backend: native
  n: 6
  max_tokens: 72
actor:
  lr: 1.5e-5
  schedule: linear
run:
  steps: 20
  prompts_per_step: 8
  save_every: 0
