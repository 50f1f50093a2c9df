#!/usr/bin/env bash
# Qwen3-30B-A3B in FP8 on one node: 16 of a layer's 128 experts on each GPU, FP32 masters, FP8 moments, BF16 gradients.
# Hardware: 8 x h100
#
#   DATA=corpus_text_document TOKENIZER=Qwen/Qwen3-30B-A3B-Base SAVE=runs/30b examples/qwen3_30b_a3b.sh [FLAGS]
#
# With E4M3 and one scale a tensor, one launch multiplies all of a GPU's experts. `hybrid` and `blockwise` take a loop.
# FLAGS override those below. The same command resumes the run.
# With RUN_WITH="megafp8 plan" it is planned instead, and needs no GPU and none of its files.
set -euo pipefail
: "${DATA:?set it to the --output-prefix of megafp8 preprocess, followed by _text_document}"
: "${TOKENIZER:?set it to the Hugging Face folder or name of the Qwen3 tokenizer}"
: "${SAVE:?set it to a folder for checkpoints}"

exec ${RUN_WITH:-} torchrun --nproc-per-node "${GPUS:-8}" "$(dirname "$0")/../pretrain_gpt.py" \
    --num-layers 48 --hidden-size 2048 --num-attention-heads 32 --kv-channels 128 --seq-length 4096 \
    --group-query-attention --num-query-groups 4 --qk-layernorm --rotary-base 1000000 --vocab-size 151936 \
    --swiglu --normalization RMSNorm --norm-epsilon 1e-6 --position-embedding-type rope --disable-bias-linear \
    --untie-embeddings-and-output-weights --hidden-dropout 0 --attention-dropout 0 \
    --ffn-hidden-size 6144 --num-experts 128 --moe-router-topk 8 --moe-ffn-hidden-size 768 \
    --moe-aux-loss-coeff 1e-3 --expert-model-parallel-size 8 \
    --bf16 --fp8-format e4m3 --fp8-weight-cache --use-distributed-optimizer \
    --use-precision-aware-optimizer --main-grads-dtype bf16 --exp-avg-dtype fp8 --exp-avg-sq-dtype fp8 \
    --micro-batch-size 2 --global-batch-size 512 --train-iters 100000 \
    --lr 3e-4 --min-lr 3e-5 --lr-decay-style cosine --lr-warmup-iters 2000 \
    --weight-decay 0.1 --adam-beta2 0.95 \
    --tokenizer-type HuggingFaceTokenizer --tokenizer-model "$TOKENIZER" \
    --data-path "$DATA" --split 998,1,1 \
    --save "$SAVE" --load "$SAVE" --save-interval 200 --keep-checkpoints 3 \
    --eval-interval 1000 --eval-iters 10 --log-interval 10 --metrics-file "$SAVE/metrics.jsonl" \
    "$@"
