# The sampling of DeepSeek-R1's model card, on a maths contest. It needs a GPU, vLLM and treadle[math].
model:
  path: deepseek-ai/DeepSeek-R1-Distill-Qwen-1.5B
data:
  val: HuggingFaceH4/aime_2024::train  # 30 problems, in its only split
  prompt_template: '{problem} Please reason step by step, and put your final answer within \boxed{{}}.'
  answer_key: answer
reward:
  function: math_verify
rollout:
  backend: vllm
  n: 64
  temperature: 0.6
  top_p: 0.95
  max_tokens: 32768
run:
  dir: ../../runs/r1_math
