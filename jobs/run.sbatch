#!/bin/bash
# Run every stage of a config in one job, on cores.
#   source jobs/site.sh && sbatch jobs/run.sbatch CONFIG
#SBATCH --job-name=hpcleak-run
#SBATCH --ntasks=32
#SBATCH --mem-per-cpu=3G
#SBATCH --time=08:00:00
#SBATCH --output=%x-%j.log
#SBATCH --open-mode=append
#SBATCH --signal=USR1@300
#SBATCH --requeue
set -e
export HPCLEAK_REQUEUES=${HPCLEAK_REQUEUES:-20}
# Slurm 22.05 to 23.02 does not hand --cpus-per-task on to srun.
if [ -n "$SLURM_CPUS_PER_TASK" ]; then export SRUN_CPUS_PER_TASK=$SLURM_CPUS_PER_TASK; fi
# A requeued job must not reuse a step's number: MPICH 5 would reopen that step's shared memory.
for _ in $(seq "${SLURM_RESTART_COUNT:-0}"); do srun --nodes=1 --ntasks=1 true; done
srun --kill-on-bad-exit hpcleak run "$@"
