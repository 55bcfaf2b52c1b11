#!/bin/bash
# One miner on several machines:  sbatch configs/slurm/miner.sbatch miner.toml
#SBATCH --job-name=muster
#SBATCH --nodes=2
#SBATCH --ntasks-per-node=1
#SBATCH --gpus-per-node=8
#SBATCH --exclusive
#SBATCH --requeue
# The miner saves its steps when it gets this signal, two minutes before the job's time is up.
#SBATCH --signal=TERM@120
set -euo pipefail

FIRST=$(scontrol show hostnames "$SLURM_JOB_NODELIST" | sed -n 1p)
export FIRST CONFIG=$1
srun bash -c 'exec torchrun --nnodes "$SLURM_NNODES" --node-rank "$SLURM_NODEID" \
  --master-addr "$FIRST" --nproc-per-node gpu --max-restarts 100 --shutdown-timeout 60 \
  --no-python muster miner --config "$CONFIG"'
