#!/bin/bash
#SBATCH --job-name=train
#SBATCH --nodes=2
#SBATCH --ntasks-per-node=1
#SBATCH --cpus-per-task=32
#SBATCH --gpus-per-node=8
#SBATCH --time=12:00:00
# Five minutes before the time is up, every worker gets USR1. Leave this out if yours do not handle it.
#SBATCH --signal=USR1@300

exec idistrun --nnodes "$SLURM_JOB_NUM_NODES" --nproc_per_node gpu --max-restarts 3 train.py "$@"
