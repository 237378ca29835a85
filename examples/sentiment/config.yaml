# A sentiment classifier teaches distilgpt2 to continue reviews kindly. The KL term keeps it near English.
model:
  path: distilbert/distilgpt2
data:
  train: train.jsonl
  val: val.jsonl
reward:
  function: classifier
classifier:
  path: distilbert/distilbert-base-uncased-finetuned-sst-2-english
  label: POSITIVE
rollout:
  backend: native
  n: 8
  max_tokens: 16
validation:
  n: 4
  temperature: 1.0
algorithm:
  kl_coef: 0.02
actor:
  lr: 1.0e-4
  schedule: linear
run:
  dir: ../../runs/sentiment
  steps: 20
  prompts_per_step: 4
  save_every: 0
