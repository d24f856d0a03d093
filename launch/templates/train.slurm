#!/bin/bash
# sbatch train.slurm run_dir=/shared/runs/first data=criteo data.path=/shared/criteo
# run_dir must be on a file system that all nodes share, unless checkpoint.mirror is given.
# For nodes without GPUs, remove --gpus-per-node and set DEVICE=cpu.
#SBATCH --job-name=shardwright
#SBATCH --nodes=2
#SBATCH --ntasks-per-node=1
#SBATCH --gpus-per-node=8
#SBATCH --cpus-per-task=32
# All of the node's memory. Shared memory, which NCCL and the CPU ranks use, counts against it.
#SBATCH --mem=0
#SBATCH --time=24:00:00
# Two minutes before the time limit, each torchrun gets SIGTERM and the ranks save.
# A job that is pre-empted is queued again, and resumes.
#SBATCH --signal=TERM@120
#SBATCH --requeue
set -euo pipefail

export TORCH_ELASTIC_SHUTDOWN_TIMEOUT=120  # else torchrun kills the ranks 30 s after SIGTERM

first_host=$(scontrol show hostnames "$SLURM_JOB_NODELIST" | sed -n 1p)
# Since Slurm 22.05, srun may not inherit the job's CPUs. NCCL needs the node's limit on locked memory.
srun --cpus-per-task="${SLURM_CPUS_PER_TASK:-1}" --propagate=NONE torchrun \
  --nnodes="$SLURM_JOB_NUM_NODES" \
  --nproc-per-node="${RANKS_PER_HOST:-8}" \
  --max-restarts=3 \
  --rdzv-backend=c10d \
  --rdzv-endpoint="$first_host:${RENDEZVOUS_PORT:-29400}" \
  --rdzv-id="$SLURM_JOB_ID" \
  -m shardwright.launch.train cluster.device="${DEVICE:-cuda}" "$@"
