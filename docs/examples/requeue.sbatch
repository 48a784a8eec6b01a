#!/bin/bash
# A run that outlasts its time limit, and survives preemption. Its arguments go to train.
#SBATCH --job-name=train
#SBATCH --nodes=2
#SBATCH --ntasks-per-node=1
#SBATCH --cpus-per-task=32
#SBATCH --gpus-per-node=8
#SBATCH --time=04:00:00
# Five minutes before the time is up, every worker gets USR1.
#SBATCH --signal=USR1@300
#SBATCH --requeue
#SBATCH --open-mode=append

idistrun --nnodes "$SLURM_JOB_NUM_NODES" --nproc_per_node gpu --max-restarts 3 ./train "$@"
code=$?

# The workers have saved, and have more to do.
if ((code == 75)); then scontrol requeue "$SLURM_JOB_ID"; fi
exit $code
