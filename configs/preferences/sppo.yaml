# SPPO (Wu et al. 2024), for treadle dpo: each response moves by how many of the others it beats.
# A step is one of the paper's iterations. Add model.path, data.train and reward.function.
rollout:
  backend: native
  n: 5
  max_tokens: 512
preference:
  loss: sppo
  beta: 0.001 # the paper's eta is 1 / beta
actor:
  lr: 5.0e-7
  minibatch: 64
run:
  prompts_per_step: 4096
