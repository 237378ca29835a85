# CISPO (MiniMax 2025): the ratio is a clipped weight, so every token keeps its gradient.
algorithm:
  advantage: grpo
  loss: cispo
  loss_options: {clip_low: 1.0, clip_high: 0.2}
actor:
  lr: 1.0e-5
  minibatch: 4

# The quickstart's task.
model: {path: HuggingFaceTB/SmolLM2-135M-Instruct}
data: {train: ../../examples/arithmetic/train.jsonl, val: ../../examples/arithmetic/val.jsonl}
reward: {function: last_number}
rollout: {backend: native, n: 8, max_tokens: 24}
run: {dir: ../../runs/cispo, steps: 40, prompts_per_step: 8}
