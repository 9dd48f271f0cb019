#!/bin/bash
# Train one member in each task of an array.
#   source jobs/site.sh && sbatch --array=0-99%8 jobs/train-array.sbatch CONFIG
#SBATCH --job-name=hpcleak-train-array
#SBATCH --array=0-1
#SBATCH --ntasks=1
#SBATCH --gpus-per-task=1
#SBATCH --mem-per-cpu=4G
#SBATCH --time=02:00:00
#SBATCH --output=%x-%A_%a.log
#SBATCH --open-mode=append
#SBATCH --signal=USR1@300
#SBATCH --requeue
set -e
export HPCLEAK_REQUEUES=${HPCLEAK_REQUEUES:-20}
# Slurm 22.05 to 23.02 does not hand --cpus-per-task on to srun.
if [ -n "$SLURM_CPUS_PER_TASK" ]; then export SRUN_CPUS_PER_TASK=$SLURM_CPUS_PER_TASK; fi
# Each rank picks its own GPU. Bound to one, it would hide the others from NCCL.
# A requeued job must not reuse a step's number: MPICH 5 would reopen that step's shared memory.
for _ in $(seq "${SLURM_RESTART_COUNT:-0}"); do srun --nodes=1 --ntasks=1 true; done
srun --kill-on-bad-exit --gpu-bind=none hpcleak train "$@" \
  --member "$SLURM_ARRAY_TASK_ID"
