#!/bin/bash
# Up to 30 jobs, one after another, for clusters where a job may not call sbatch. From the repository's root:
#   sbatch examples/slurm/array.sbatch SAVE_FOLDER FLAGS...
#SBATCH --job-name=megafp8
#SBATCH --array=1-30%1
#SBATCH --nodes=2
#SBATCH --ntasks-per-node=1
#SBATCH --gpus-per-node=8
#SBATCH --exclusive
# All of each node's memory, which --exclusive does not grant. --async-save copies the state into it.
#SBATCH --mem=0
#SBATCH --time=04:00:00
# Ten minutes' warning, to this script. It must cover one step and one save.
#SBATCH --signal=B:USR1@600
set -euo pipefail
source examples/slurm/job.sh

is_over || train
has_ended && scancel --state=PENDING "$SLURM_ARRAY_JOB_ID"
exit "$status"
