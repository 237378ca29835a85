# REINFORCE++ (Hu et al. 2025): returns with a KL charge, whitened over the batch.
algorithm:
  advantage: reinforce_plus_plus
  reward_kl_coef: 0.001
actor:
  lr: 1.0e-5

# The quickstart's task.
model: {path: HuggingFaceTB/SmolLM2-135M-Instruct}
data: {train: ../../examples/arithmetic/train.jsonl, val: ../../examples/arithmetic/val.jsonl}
reward: {function: last_number}
rollout: {backend: native, n: 8, max_tokens: 24}
run: {dir: ../../runs/reinforce_plus_plus, steps: 40, prompts_per_step: 8}
