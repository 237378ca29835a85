# Trains the model behind an agent that knows nothing of treadle. It needs `pip install openai`.
model:
  path: HuggingFaceTB/SmolLM2-135M-Instruct
data:
  train: ../arithmetic/train.jsonl
  val: ../arithmetic/val.jsonl
agent:
  function: agent.py:run
  context_tokens: 256
rollout:
  backend: native
  n: 8
  max_tokens: 20
  temperature: 0.8
actor:
  lr: 2.0e-5
  schedule: linear
run:
  dir: ../../runs/openai_agent
  steps: 12
  prompts_per_step: 4
  save_every: 0
