# ReMax (Li et al. 2023): the baseline is the greedy response's score.
algorithm:
  advantage: remax
  reward_kl_coef: 0.001
actor:
  lr: 1.0e-5

# The quickstart's task.
model: {path: HuggingFaceTB/SmolLM2-135M-Instruct}
data: {train: ../../examples/arithmetic/train.jsonl, val: ../../examples/arithmetic/val.jsonl}
reward: {function: last_number}
rollout: {backend: native, n: 8, max_tokens: 24}
run: {dir: ../../runs/remax, steps: 40, prompts_per_step: 8}
