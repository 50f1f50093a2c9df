#!/bin/bash
# Check the kernels on every GPU, and the network between the nodes. Give it the #SBATCH lines of your training job.
#   sbatch examples/slurm/doctor.sbatch
#SBATCH --job-name=megafp8-doctor
#SBATCH --nodes=2
#SBATCH --ntasks-per-node=1
#SBATCH --gpus-per-node=8
#SBATCH --exclusive
#SBATCH --mem=0
#SBATCH --time=00:15:00
set -euo pipefail

export MASTER_ADDR=${MASTER_ADDR:-$(hostname)} MASTER_PORT=${MASTER_PORT:-29500}
# In single quotes, so that each node fills in its own name and its own number of GPUs.
srun bash -c 'ulimit -Sn hard
    exec torchrun --nnodes "$SLURM_JOB_NUM_NODES" --nproc-per-node "${SLURM_GPUS_ON_NODE:-1}" \
        --rdzv-backend c10d --rdzv-endpoint "$MASTER_ADDR:$MASTER_PORT" --rdzv-id "$SLURM_JOB_ID" \
        --local-addr "$(hostname)" -m megafp8 doctor'
