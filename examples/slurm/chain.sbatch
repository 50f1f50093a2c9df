#!/bin/bash
# A job that queues its own successor until the run is done. Edit the #SBATCH lines, then, from the repository's root:
#   sbatch examples/slurm/chain.sbatch SAVE_FOLDER FLAGS...
#SBATCH --job-name=megafp8
#SBATCH --nodes=2
#SBATCH --ntasks-per-node=1
#SBATCH --gpus-per-node=8
#SBATCH --exclusive
# All of each node's memory, which --exclusive does not grant. --async-save copies the state into it.
#SBATCH --mem=0
#SBATCH --time=04:00:00
#SBATCH --no-requeue
# Ten minutes' warning, to this script. It must cover one step and one save.
#SBATCH --signal=B:USR1@600
set -euo pipefail
source examples/slurm/job.sh

is_over && exit 0
# Queued first, so that the chain outlives a node that dies under this script.
next=$(sbatch --parsable --dependency="afterany:$SLURM_JOB_ID" examples/slurm/chain.sbatch "$@")
train
has_ended && scancel "${next%%;*}"
exit "$status"
