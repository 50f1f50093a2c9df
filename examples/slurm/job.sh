# What chain.sbatch and array.sbatch share. It reads their arguments: SAVE_FOLDER FLAGS...
save=${1:?Give the folder to save in, then the training flags.}
flags=("${@:2}")
status=0
mkdir -p "$save"

has_ended() {
    [[ -e $save/DONE || -e $save/STOP ]]
}

# Call this once, at the start. After three jobs in a row without a new checkpoint it gives up, by making STOP.
is_over() {
    local step before="" count=0
    if ! has_ended; then
        step=$(cat "$save/latest_checkpointed_iteration.txt" 2>/dev/null || echo none)
        [[ -s $save/.slurm-jobs ]] && read -r before count <"$save/.slurm-jobs"
        [[ $before == "$step" ]] || count=0
        echo "$step $((count + 1))" >"$save/.slurm-jobs"
        ((count < 3)) && return 1
        echo "Three jobs in a row saved nothing. Read their logs, then remove this file." | tee "$save/STOP"
        rm "$save/.slurm-jobs"
    fi
    echo "Not training: $save holds DONE or STOP."
}

# Sets $status. srun passes USR1 on to node.sh on every node. TERM is sent as USR1 too: on TERM, srun kills its tasks.
train() {
    export MASTER_ADDR=${MASTER_ADDR:-$(hostname)} MASTER_PORT=${MASTER_PORT:-29500}
    srun bash examples/slurm/node.sh "${flags[@]}" --save "$save" --load "$save" &
    child=$!
    trap 'kill -USR1 "$child" 2>/dev/null || true' USR1 TERM
    while kill -0 "$child" 2>/dev/null; do wait "$child" || true; done  # A signal ends `wait` early.
    wait "$child" || status=$?
}
