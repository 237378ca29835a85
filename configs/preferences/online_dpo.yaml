# Online DPO (Guo et al. 2024), for treadle dpo: the reward ranks two fresh responses at every step.
# Add model.path, data.train and reward.function.
rollout:
  backend: native
  n: 2
  max_tokens: 512
preference:
  reference: start
actor:
  lr: 5.0e-7
run:
  prompts_per_step: 64
