#!/bin/bash
# Train on several nodes; save when preempted or near the time limit, and go back into the queue.
#   sbatch examples/slurm.sh --data.train my.jsonl --model.source Qwen/Qwen3-8B --shard
#SBATCH --nodes=2
#SBATCH --ntasks-per-node=1
#SBATCH --gpus-per-node=8
#SBATCH --cpus-per-task=64
#SBATCH --time=04:00:00
#SBATCH --signal=B:USR1@600
#SBATCH --requeue
#SBATCH --open-mode=append
set -u

out=${OUT:-runs/slurm-$SLURM_JOB_ID}  # on a file system that all nodes share; a requeued job keeps its id
head_node=$(scontrol show hostnames "$SLURM_JOB_NODELIST" | head -n 1)

# torchrun passes SIGTERM on to its workers, which save at the end of their step. By default it kills them 30 s later.
export TORCH_ELASTIC_SHUTDOWN_TIMEOUT=540
interrupted=0
trap 'interrupted=1; scancel --signal=TERM "$SLURM_JOB_ID.0"' USR1 TERM

srun torchrun --nnodes="$SLURM_JOB_NUM_NODES" --nproc-per-node="$SLURM_GPUS_ON_NODE" --max-restarts=2 \
    --rdzv-backend=c10d --rdzv-endpoint="$head_node:${PORT:-29500}" --rdzv-id="$SLURM_JOB_ID" \
    train.py --out "$out" "$@" &
step=$!
wait "$step"
status=$?
if [ "$interrupted" = 1 ]; then
    wait "$step"  # the signal ended the first wait; this one lasts until the save is done
    exec scontrol requeue "$SLURM_JOB_ID"
fi
exit "$status"
