# DAPO (Yu et al. 2025): a higher clip, dynamic sampling, a token-level loss and a soft length penalty.
algorithm:
  advantage: grpo
  loss_options: {clip_low: 0.2, clip_high: 0.28, ratio_cap: 10}
  filter_groups: score
  overlong_buffer: 4
actor:
  lr: 1.0e-5
  minibatch: 4

# The quickstart's task.
model: {path: HuggingFaceTB/SmolLM2-135M-Instruct}
data: {train: ../../examples/arithmetic/train.jsonl, val: ../../examples/arithmetic/val.jsonl}
reward: {function: last_number}
rollout: {backend: native, n: 8, max_tokens: 24}
run: {dir: ../../runs/dapo, steps: 40, prompts_per_step: 8}
