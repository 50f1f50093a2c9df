#!/bin/bash
# One node's torchrun, started by srun. The arguments are the training flags.

ulimit -Sn hard  # The first node's torchrun holds two sockets for each rank of the job.

# USR1 is the warning that the job asked for, and TERM comes with preemption. SLURM kills the workers as soon as this
# script has ended, so it and torchrun must outlast both. torchrun inherits this setting and is told not to handle
# TERM, since it would give its workers only 30 seconds to save. They inherit it too, until they listen.
trap '' USR1 TERM
torchrun --nnodes "$SLURM_JOB_NUM_NODES" --nproc-per-node "${SLURM_GPUS_ON_NODE:-1}" --max-restarts "${MAX_RESTARTS:-3}" \
    --rdzv-backend c10d --rdzv-endpoint "$MASTER_ADDR:$MASTER_PORT" --rdzv-id "$SLURM_JOB_ID" \
    --local-addr "$(hostname)" --signals-to-handle SIGINT,SIGHUP,SIGQUIT pretrain_gpt.py "$@" &
launcher=$!
received=USR1
trap 'received=USR1' USR1
trap 'received=TERM' TERM
wait "$launcher"  # A signal ends this early.

# It goes straight to the workers, and is repeated for those that are still starting.
while kill -0 "$launcher" 2>/dev/null; do
    pkill "-$received" -P "$launcher"
    sleep 1
done
wait "$launcher"
