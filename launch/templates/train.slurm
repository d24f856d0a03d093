#!/bin/bash
# sbatch train.slurm run_dir=/shared/runs/first data=criteo data.path=/shared/criteo
# run_dir and the data must be on a file system that all nodes share.
#SBATCH --job-name=shardwright
#SBATCH --nodes=2
#SBATCH --ntasks-per-node=1
#SBATCH --cpus-per-task=8
#SBATCH --time=24:00:00
# Two minutes before the time limit, each torchrun gets SIGTERM and the ranks save.
# A job that is pre-empted is queued again, and resumes.
#SBATCH --signal=TERM@120
#SBATCH --requeue
set -euo pipefail

first_host=$(scontrol show hostnames "$SLURM_JOB_NODELIST" | sed -n 1p)
srun torchrun \
  --nnodes="$SLURM_JOB_NUM_NODES" \
  --nproc-per-node="${RANKS_PER_HOST:-8}" \
  --max-restarts=3 \
  --rdzv-backend=c10d \
  --rdzv-endpoint="$first_host:${RENDEZVOUS_PORT:-29400}" \
  --rdzv-id="$SLURM_JOB_ID" \
  -m shardwright.launch.train "$@"
