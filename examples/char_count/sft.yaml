# Teaches both a bare answer and a worked one. run.sh names the data and the folder.
model:
  path: HuggingFaceTB/SmolLM2-135M-Instruct
actor:
  lr: 1.0e-4
  schedule: linear
run:
  prompts_per_step: 12
