# GRPO with LoRA on GSM8K, sized for one GPU of 24 GB. No GPU has run it. It needs treadle[lora].
# The base takes 8.0 GB, the adapter with its optimizer 1.3 GB, and the cache 4.8 GB.
model:
  path: Qwen/Qwen3-4B
  lora_rank: 32
  lora_alpha: 32
data:  # `python examples/gsm8k/prepare.py` writes these
  train: ../../examples/gsm8k/data/train.parquet
  val: ../../examples/gsm8k/data/test.parquet
  max_prompt_tokens: 512
  chat_template_kwargs: {enable_thinking: false}
reward:
  function: gsm8k
rollout:
  backend: native
  n: 8
  max_tokens: 1024
  cache_tokens: 32768
actor:
  lr: 1.0e-5
run:
  dir: ../../runs/qwen3_4b_lora
  prompts_per_step: 32
