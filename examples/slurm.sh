#!/bin/bash
# Train on several nodes; save when cancelled or preempted; near the time limit, save and go back into the queue.
#   sbatch examples/slurm.sh --data.train my.jsonl --model.source Qwen/Qwen3-8B --shard --shard-over 8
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

# torchrun passes SIGTERM on to its workers, which save, and kills them 30 s later. This variable lengthens the wait
# in torch 2.13, but not in 2.11; docs/checkpoints.md says what is saved in 30 s.
export TORCH_ELASTIC_SHUTDOWN_TIMEOUT=540
signal=
stop() { signal=${signal:-$1}; scancel --signal=TERM "$SLURM_JOB_ID.0"; }
trap 'stop USR1' USR1  # the time limit is near
trap 'signal=TERM; stop TERM' TERM  # cancelled, or preempted; SLURM itself requeues a preempted job

srun torchrun --nnodes="$SLURM_JOB_NUM_NODES" --nproc-per-node="${SLURM_GPUS_ON_NODE:-1}" --max-restarts=2 \
    --rdzv-backend=c10d --rdzv-endpoint="$head_node:${PORT:-29500}" --rdzv-id="$SLURM_JOB_ID" \
    train.py --out "$out" "$@" &
step=$!
wait "$step"
status=$?
while kill -0 "$step" 2>/dev/null; do  # a signal ends a wait, but the save has to finish
    wait "$step"
    status=$?
done
if [ "$signal" = USR1 ]; then
    exec scontrol requeue "$SLURM_JOB_ID"
fi
exit "$status"
