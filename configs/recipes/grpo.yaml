# GRPO (Shao et al. 2024), with its KL term.
algorithm:
  advantage: grpo
  aggregation: seq-mean-token-mean
  kl_coef: 0.001
actor:
  lr: 1.0e-5

# The quickstart's task.
model: {path: HuggingFaceTB/SmolLM2-135M-Instruct}
data: {train: ../../examples/arithmetic/train.jsonl, val: ../../examples/arithmetic/val.jsonl}
reward: {function: last_number}
rollout: {backend: native, n: 8, max_tokens: 24}
run: {dir: ../../runs/grpo, steps: 40, prompts_per_step: 8}
