# KL-Cov (Cui et al. 2025): holds back the few tokens that drain entropy.
algorithm:
  advantage: grpo
  loss: kl_cov
  loss_options: {fraction: 2.0e-3, kl_coef: 1.0}
actor:
  lr: 1.0e-5
  minibatch: 4

# The quickstart's task.
model: {path: HuggingFaceTB/SmolLM2-135M-Instruct}
data: {train: ../../examples/arithmetic/train.jsonl, val: ../../examples/arithmetic/val.jsonl}
reward: {function: last_number}
rollout: {backend: native, n: 8, max_tokens: 24}
run: {dir: ../../runs/kl_cov, steps: 40, prompts_per_step: 8}
