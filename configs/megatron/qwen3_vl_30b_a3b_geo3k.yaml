# GRPO for Qwen3-VL-30B-A3B on Geometry3K, on 2 nodes of 8 GPUs with 80 GB. It has never run: see docs/megatron.md.
model: {path: Qwen/Qwen3-VL-30B-A3B-Instruct}
data:
  train: hiyouga/geometry3k
  val: hiyouga/geometry3k
  prompt_key: problem
  max_prompt_tokens: 1024
  overlong: drop
reward: {function: math_verify}
rollout:
  backend: vllm
  router_replay: true
  tensor_parallel: 4
  n: 5
  max_tokens: 2048
actor:
  backend: megatron
  tensor_parallel: 2
  pipeline_parallel: 2
  stage_layers: [23, 25]  # the first stage also has the vision tower
  expert_parallel: 8
  micro_batch_tokens: 8192
  recompute: true
  offload_optimizer: true
  lr: 1.0e-6
  minibatch: 128
cluster: {kind: ray, nodes: 2, workers: 16}
run: {dir: ../../runs/qwen3_vl_30b_a3b_geo3k, steps: 60, prompts_per_step: 512, save_every: 10, eval_every: 5}
