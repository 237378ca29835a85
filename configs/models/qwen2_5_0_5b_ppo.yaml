# PPO with a critic on GSM8K, sized for one GPU. No GPU has run it.
model:
  path: Qwen/Qwen2.5-0.5B-Instruct
data:  # `python examples/gsm8k/prepare.py` writes these
  train: ../../examples/gsm8k/data/train.parquet
  val: ../../examples/gsm8k/data/test.parquet
  max_prompt_tokens: 512
  epochs: 15
reward:
  function: gsm8k
rollout:
  backend: native
  n: 1
  max_tokens: 512
algorithm:
  advantage: gae
  advantage_options: {gamma: 1.0, lam: 1.0}
  reward_kl_coef: 0.001
actor:
  lr: 1.0e-6
  minibatch: 64
critic:
  lr: 1.0e-5
run:
  dir: ../../runs/qwen2_5_0_5b_ppo
  prompts_per_step: 256
  eval_every: 10
