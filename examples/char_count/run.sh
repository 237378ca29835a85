#!/usr/bin/env bash
# Makes the data, runs SFT and then GRPO, and measures the model after each. Run again, it resumes.
set -euo pipefail
here=$(dirname "$0")
out=${1:-runs/char_count}

measure() {
  treadle eval --config "$here/grpo.yaml" model.path="$out/$1/model" data.val="$out/data/test.jsonl" \
    run.dir="$out/$1_eval"
}

python3 "$here/make_data.py" "$out/data"
treadle sft --config "$here/sft.yaml" data.train="$out/data/sft.jsonl" run.dir="$out/sft"
measure sft
treadle ppo --config "$here/grpo.yaml" model.path="$out/sft/model" data.train="$out/data/train.jsonl" \
  run.dir="$out/grpo"
measure grpo
