# DAPO (Yu et al. 2025) for Qwen3-30B-A3B, on 4 nodes of 8 GPUs with 80 GB. It has never run: see docs/megatron.md.
model: {path: Qwen/Qwen3-30B-A3B-Base}
data:
  train: BytedTsinghua-SIA/DAPO-Math-17k
  max_prompt_tokens: 2048
  overlong: drop
reward: {function: math_verify}
rollout:
  backend: vllm
  router_replay: true
  tensor_parallel: 4
  n: 16
  max_tokens: 20480
algorithm:
  advantage: grpo
  loss_options: {clip_low: 0.2, clip_high: 0.28, ratio_cap: 10}
  filter_groups: score
  overlong_buffer: 4096
actor:
  backend: megatron
  tensor_parallel: 4
  pipeline_parallel: 2
  expert_parallel: 8
  micro_batch_tokens: 24576
  recompute: true
  offload_optimizer: true
  lr: 1.0e-6
  warmup_steps: 10
  weight_decay: 0.1
  minibatch: 32
cluster: {kind: ray, nodes: 4, workers: 32}
run: {dir: ../../runs/qwen3_30b_a3b_dapo, steps: 300, prompts_per_step: 512, save_every: 10}
