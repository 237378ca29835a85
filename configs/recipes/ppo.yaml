# PPO (Schulman et al. 2017): a critic, two updates a step, and an adaptive KL charge.
algorithm:
  advantage: gae
  advantage_options: {gamma: 1.0, lam: 0.95}
  reward_kl_coef: 0.001
  reward_kl_target: 0.1
actor:
  lr: 1.0e-5
  minibatch: 4
critic:
  lr: 1.0e-4

# The quickstart's task.
model: {path: HuggingFaceTB/SmolLM2-135M-Instruct}
data: {train: ../../examples/arithmetic/train.jsonl, val: ../../examples/arithmetic/val.jsonl}
reward: {function: last_number}
rollout: {backend: native, n: 8, max_tokens: 24}
run: {dir: ../../runs/ppo, steps: 40, prompts_per_step: 8}
