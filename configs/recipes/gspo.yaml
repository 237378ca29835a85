# GSPO (Zheng et al. 2025): one clipped ratio for the whole response.
algorithm:
  advantage: grpo
  loss: gspo
actor:
  lr: 1.0e-5
  minibatch: 4

# The quickstart's task.
model: {path: HuggingFaceTB/SmolLM2-135M-Instruct}
data: {train: ../../examples/arithmetic/train.jsonl, val: ../../examples/arithmetic/val.jsonl}
reward: {function: last_number}
rollout: {backend: native, n: 8, max_tokens: 24}
run: {dir: ../../runs/gspo, steps: 40, prompts_per_step: 8}
