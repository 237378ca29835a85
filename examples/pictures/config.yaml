# GRPO on pictures of a circle and a square, in minutes on a CPU. Run make_data.py first.
model:
  path: HuggingFaceTB/SmolVLM-256M-Instruct
  freeze_vision: true
  image_options:  # 16 tokens a picture, where the default is over 1,000
    do_image_splitting: false
    size: {longest_edge: 256}
    max_image_size: {longest_edge: 256}
data:
  train: ./data/train.jsonl
  val: ./data/val.jsonl
reward:
  function: score.py:colour
rollout:
  backend: native
  n: 16
  max_tokens: 4
validation: {temperature: 1.0, n: 8}
actor:
  lr: 2.0e-5
  schedule: linear
run:
  dir: ../../runs/pictures
  steps: 12
  prompts_per_step: 4
  eval_every: 0
  save_every: 0
