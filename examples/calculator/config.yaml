# A small model learns to hand its sums to a calculator, and to report the result.
model:
  path: HuggingFaceTB/SmolLM2-135M-Instruct
data:
  train: train.jsonl
  val: val.jsonl
  chat_template: template.jinja
agent:
  tools: [tools.py:calculator]
  max_turns: 2
  turn_tokens: 28
  context_tokens: 320
reward:
  function: last_number
rollout:
  backend: native
  n: 8
  max_tokens: 40
  temperature: 0.8
actor:
  lr: 2.0e-5
  schedule: linear
run:
  dir: ../../runs/calculator
  steps: 12
  prompts_per_step: 4
  save_every: 0
