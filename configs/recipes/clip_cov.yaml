# Clip-Cov (Cui et al. 2025): drops the gradient of a few tokens that drain entropy.
algorithm:
  advantage: grpo
  loss: clip_cov
  loss_options: {fraction: 2.0e-4, cov_low: 1, cov_high: 5}
actor:
  lr: 1.0e-5
  minibatch: 4

# The quickstart's task.
model: {path: HuggingFaceTB/SmolLM2-135M-Instruct}
data: {train: ../../examples/arithmetic/train.jsonl, val: ../../examples/arithmetic/val.jsonl}
reward: {function: last_number}
rollout: {backend: native, n: 8, max_tokens: 24}
run: {dir: ../../runs/clip_cov, steps: 40, prompts_per_step: 8}
