# SPIN (Chen et al. 2024), for treadle dpo: the data's answer is preferred to the model's own.
# A step is one of the paper's iterations. Add model.path, data.train and data.answer_key.
rollout:
  backend: native
  n: 1
  max_tokens: 512
preference:
  chosen: answer
  beta: 0.1
actor:
  lr: 5.0e-7
  minibatch: 64
  epochs: 2
run:
  prompts_per_step: 4096
