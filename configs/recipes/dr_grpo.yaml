# Dr. GRPO (Liu et al. 2025): no division by the group's deviation or the response's length.
algorithm:
  advantage: grpo
  advantage_options: {divide_by_std: false}
  aggregation: seq-mean-token-sum-norm
actor:
  lr: 1.0e-5

# The quickstart's task.
model: {path: HuggingFaceTB/SmolLM2-135M-Instruct}
data: {train: ../../examples/arithmetic/train.jsonl, val: ../../examples/arithmetic/val.jsonl}
reward: {function: last_number}
rollout: {backend: native, n: 8, max_tokens: 24}
run: {dir: ../../runs/dr_grpo, steps: 40, prompts_per_step: 8}
