#!/usr/bin/env bash
# Trains on all GPUs of a Slurm allocation, and requeues itself until the run is done:
#
#   sbatch --nodes=4 --gpus-per-node=8 --time=24:00:00 configs/cluster/slurm.sh --config FILE [key=value ...]
#
# Submit it from an environment with treadle[ray] that all nodes see, as they must see run.dir.
#SBATCH --job-name=treadle
#SBATCH --exclusive
#SBATCH --mem=0
#SBATCH --requeue
#SBATCH --open-mode=append
set -uo pipefail

# Only this job's processes know the token.
RAY_AUTH_TOKEN=$(python -c 'import secrets; print(secrets.token_hex(32))')
export RAY_AUTH_TOKEN RAY_AUTH_MODE=token RAY_USAGE_STATS_ENABLED=0 RAY_worker_niceness=0

head=$SLURMD_NODENAME # where this script runs
port=$((20000 + SLURM_JOB_ID % 10000))
address=$(hostname):$port
start() { # on each node that the first argument chooses
  srun "$1" --nodes="$2" --ntasks-per-node=1 --cpus-per-task="$SLURM_CPUS_ON_NODE" --overlap --no-kill \
    ray start --block --num-cpus="$SLURM_CPUS_ON_NODE" "${@:3}" &
}
start --nodelist="$head" 1 --head --port="$port" --include-dashboard=false
if ((SLURM_JOB_NUM_NODES > 1)); then
  start --exclude="$head" $((SLURM_JOB_NUM_NODES - 1)) --address="$address"
fi

# The margin is for the last step and its save.
minutes=null # if the job has no time limit
if end=$(date -d "$(squeue --noheader --job "$SLURM_JOB_ID" --format=%e)" +%s 2>/dev/null); then
  minutes=$(((end - $(date +%s)) / 60 - ${MARGIN_MINUTES:-15}))
  ((minutes > 0)) || { echo "--time must be over MARGIN_MINUTES, which is 15 by default." >&2; exit 2; }
fi
treadle ppo cluster.kind=ray cluster.address="$address" cluster.wait_minutes=10 \
  cluster.nodes="$SLURM_JOB_NUM_NODES" cluster.workers=$((SLURM_JOB_NUM_NODES * ${SLURM_GPUS_ON_NODE:-1})) \
  run.max_minutes="$minutes" run.save_minutes=30 "$@"
status=$?
if ((status == 75)); then
  scontrol requeue "$SLURM_JOB_ID"
fi
exit "$status"
