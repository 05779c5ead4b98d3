#!/bin/bash
# Trains on every node of an allocation: sbatch --nodes 4 train.sbatch DATA RUN_FOLDER
# It has not been run.
#SBATCH --job-name shoal
#SBATCH --ntasks-per-node 1
#SBATCH --exclusive
#SBATCH --requeue
set -euo pipefail

SHOAL_TOKEN=$(openssl rand -hex 16)
export SHOAL_TOKEN
first_node=$(scontrol show hostnames "$SLURM_JOB_NODELIST" | head -n 1)

# `srun shoal train ...` works too. With a launcher on each node, the job outlives any worker, rank 0 included.
srun --no-kill shoal launch -n 2 --nodes "$SLURM_JOB_NUM_NODES" --coordinator "$first_node:7000" --restarts 3 -- \
  shoal train mlp --data "$1" --out "$2" --shards 8 --resume
