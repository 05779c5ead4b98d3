#!/bin/bash
# Trains on every node of an allocation: sbatch --nodes 4 train.sbatch DATA RUN_FOLDER [FLAGS OF shoal train]
#
# With --no-kill, the job goes on when a node is lost, as long as more than half are left. Slurm itself ends a job
# that loses its first node, on which this script runs. --requeue then starts it again, from its checkpoint.
#SBATCH --job-name shoal
#SBATCH --ntasks-per-node 1
#SBATCH --exclusive
#SBATCH --no-kill
#SBATCH --requeue
set -euo pipefail

SHOAL_TOKEN=$(openssl rand -hex 16)
export SHOAL_TOKEN
last_node=$(scontrol show hostnames "$SLURM_JOB_NODELIST" | tail -n 1)

# `srun shoal train ...` works too. A launcher on each node also starts failed workers again.
srun --no-kill --kill-on-bad-exit=0 --wait=0 \
  shoal launch -n 2 --nodes "$SLURM_JOB_NUM_NODES" --coordinator "$last_node:7000" --restarts 3 -- \
  shoal train mlp --data "$1" --out "$2" --shards 8 --resume "${@:3}"
