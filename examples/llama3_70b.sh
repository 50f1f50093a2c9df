#!/usr/bin/env bash
# Llama-3-70B in FP8 on eight nodes of eight: TP 4, PP 4 interleaved, DP 4.
# Hardware: 64 x h100
#
# On every node, with its own NODE_RANK:
#
#   MASTER_ADDR=node0 NODE_RANK=0 DATA=corpus_text_document TOKENIZER=meta-llama/Meta-Llama-3-70B \
#       SAVE=/shared/runs/70b examples/llama3_70b.sh [FLAGS]
#
# NODES=16 or 32 adds data parallelism. FLAGS override those below. The same command resumes the run.
# With RUN_WITH="megafp8 plan" it is planned instead, and needs no GPU and none of its files.
set -euo pipefail
: "${MASTER_ADDR:?set it to the host name of node 0}"
: "${NODE_RANK:?set it to the number of this node, from 0}"
: "${DATA:?set it to the --output-prefix of megafp8 preprocess, followed by _text_document}"
: "${TOKENIZER:?set it to the Hugging Face folder or name of the Llama 3 tokenizer}"
: "${SAVE:?set it to a folder for checkpoints, on storage that all nodes share}"

ulimit -Sn hard  # torchrun holds two sockets for each rank of the job.
exec ${RUN_WITH:-} torchrun --nnodes "${NODES:-8}" --nproc-per-node "${GPUS:-8}" --node-rank "$NODE_RANK" \
    --master-addr "$MASTER_ADDR" --master-port "${MASTER_PORT:-29500}" "$(dirname "$0")/../pretrain_gpt.py" \
    --num-layers 80 --hidden-size 8192 --num-attention-heads 64 --ffn-hidden-size 28672 --seq-length 8192 \
    --group-query-attention --num-query-groups 8 --rotary-base 500000 --vocab-size 128256 \
    --swiglu --normalization RMSNorm --position-embedding-type rope --disable-bias-linear \
    --untie-embeddings-and-output-weights --hidden-dropout 0 --attention-dropout 0 \
    --bf16 --fp8-format hybrid --use-distributed-optimizer \
    --tensor-model-parallel-size 4 --sequence-parallel \
    --pipeline-model-parallel-size 4 --num-virtual-stages-per-pipeline-rank 5 \
    --micro-batch-size 1 --global-batch-size 512 --train-iters 100000 \
    --lr 1.5e-4 --min-lr 1.5e-5 --lr-decay-style cosine --lr-warmup-iters 2000 \
    --weight-decay 0.1 --adam-beta2 0.95 \
    --tokenizer-type HuggingFaceTokenizer --tokenizer-model "$TOKENIZER" \
    --data-path "$DATA" --split 998,1,1 \
    --save "$SAVE" --load "$SAVE" --save-interval 200 --keep-checkpoints 3 \
    --eval-interval 1000 --eval-iters 10 --log-interval 10 --metrics-file "$SAVE/metrics.jsonl" \
    "$@"
