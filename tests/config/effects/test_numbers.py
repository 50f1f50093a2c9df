"""The flags that change the numbers of a real run."""

import contextlib
import functools
import io
import json
import re
import uuid

import pytest

from megafp8.errors import UserError
from tests.config.effects.tables import each_change
from tests.data.corpora import write_dataset
from tests.runs import rows, train, write_corpus

BASE = """--num-layers 1 --hidden-size 32 --num-attention-heads 4 --seq-length 16 --init-method-std 0.1 --device cpu
    --micro-batch-size 2 --global-batch-size 4 --lr 3e-2 --eval-iters 0 --tokenizer-type NullTokenizer --vocab-size 67
    --hidden-dropout 0 --attention-dropout 0 --kernels reference --log-interval 1"""
DATA = "--data-path corpus_text_document --split 8,1,1"
STEPS, SAMPLES = f"--train-iters 3 {DATA}", f"--train-samples 12 {DATA}"
FP8, NARROW = f"{STEPS} --fp8-format hybrid", f"{STEPS} --bf16 --use-precision-aware-optimizer"
PER_SPLIT = "--train-iters 1 --eval-iters 1 --train-data-path a --valid-data-path a --test-data-path a"
YARN = f"{STEPS} --position-embedding-type yarn --rotary-scaling-factor 4"
RAMP = "--weight-decay-incr-style linear --start-weight-decay 0 --end-weight-decay 1"
EXPERTS = f"{STEPS} --num-experts 4 --disable-bias-linear"
BIASED = f"{EXPERTS} --moe-router-score-function sigmoid --moe-router-enable-expert-bias"

CHANGES = {
    STEPS: """--num-layers 2; --hidden-size 16; --num-attention-heads 2; --group-query-attention; --kv-channels 4;
        --ffn-hidden-size 48; --normalization RMSNorm; --norm-epsilon 0.1; --qk-layernorm; --squared-relu;
        --no-bias-gelu-fusion; --disable-bias-linear; --untie-embeddings-and-output-weights; --window-size 3,0;
        --position-embedding-type none; --seed 1; --init-method-std 0.2; --embedding-init-method-std 0.2;
        --init-method-xavier-uniform; --hidden-dropout 0.1; --attention-dropout 0.1; --bf16; --fp16;
        --fp8-format e4m3; --adam-beta1 0.5; --adam-beta2 0.5; --adam-eps 1e-3; --clip-grad 0;
        --global-batch-size 2; --rampup-batch-size 2 2 4; --step-batch-size-schedule 0:2 32:4; --train-iters 2;
        --lr 1e-2; --min-lr 1e-2; --decoupled-lr 1e-2; --lr-decay-style cosine; --lr-decay-iters 2;
        --lr-warmup-iters 1; --lr-warmup-fraction 0.5; --weight-decay 1; --vocab-size 70; --padded-vocab-size 70;
        --seq-length 8; --data-path a; --split 1,1,1; --dataloader-type cyclic; --eod-mask-loss;
        --reset-position-ids; --reset-attention-mask; --dataloader-inter-document-masking;
        --null-tokenizer-pad-id 5; --eval-iters 1; --iterations-to-skip 2; --load saved --finetune;
        --pretrained-checkpoint saved; --phase-transition-iterations 2; --config clipped.yaml; --freeze qkv|norm;
        --z-loss-coeff 1; --use-z-loss; --fp8-activations; --extension tests.extension.zoo:EVERYTHING""",
    f"{STEPS} --ffn-hidden-size 16 --kv-channels 8 --num-query-groups 2": "--model qwen3-0.6b",
    SAMPLES: "--train-samples 8; --lr-decay-samples 8; --lr-warmup-samples 4",
    f"{STEPS} --ffn-hidden-size 48": "--swiglu",
    f"{STEPS} --bf16": "--apply-layernorm-1p; --grad-reduce-in-bf16",  # A gain near 0 rounds more finely.
    f"{STEPS} --group-query-attention": "--num-query-groups 2",
    f"{STEPS} --disable-bias-linear": "--add-qkv-bias",
    f"{STEPS} --qk-layernorm --weight-decay 1": "--apply-wd-to-qk-layernorm",
    f"{STEPS} --position-embedding-type rope": """--rotary-base 100; --rotary-percent 0.5; --rotary-interleaved;
        --rotary-seq-len-interpolation-factor 2; --use-rope-scaling; --no-rope-freq 1""",
    YARN: """--rotary-scaling-factor 2; --yarn-original-max-position-embeddings 16; --yarn-beta-fast 100;
        --yarn-beta-slow 0.1; --mscale 2; --mscale-all-dim 1""",
    f"{YARN} --no-yarn-correction-range-round-to-int": "--yarn-correction-range-round-to-int",
    f"{STEPS} --window-size 3,0": "--window-attn-skip-freq 1",
    f"{STEPS} --bf16 --num-layers 2": "--fp32-residual-connection",
    f"{STEPS} --position-embedding-type rope --use-rope-scaling": """--rope-scaling-factor 2;
        --rope-scaling-original-context 64; --rope-scaling-low-freq-factor 2; --rope-scaling-high-freq-factor 16""",
    f"{STEPS} --fp16": "--loss-scale 8; --initial-loss-scale 8; --hysteresis 1; --min-loss-scale 3e9",
    f"{STEPS} --fp16 --initial-loss-scale 8": "--loss-scale-window 1",
    f"{STEPS} --optimizer muon": """--optimizer adam; --muon-momentum 0.5; --muon-nesterov; --muon-no-split-qkv;
        --muon-scale-mode shape_scaling; --muon-extra-scale-factor 0.2; --muon-coefficient-type simple;
        --muon-num-ns-steps 3; --muon-fp32-matmul-prec high""",
    FP8: "--fp8-recipe blockwise; --no-fp8-wgrad; --bf16-layers down; --no-fp8-activations",
    f"{FP8} --fp8-recipe delayed": "--fp8-margin 12",
    f"{FP8} --train-iters 4 --fp8-amax-history-len 4": "--fp8-amax-compute-algo max",
    f"{FP8} --train-iters 4 --fp8-amax-compute-algo max": "--fp8-amax-history-len 4",
    f"{FP8} --num-layers 2": "--first-last-layers-bf16",
    f"{FP8} --num-layers 2 --first-last-layers-bf16": "--num-layers-at-start-in-bf16 0; --num-layers-at-end-in-bf16 0",
    NARROW: "--main-grads-dtype bf16; --exp-avg-dtype fp8; --exp-avg-sq-dtype fp8",
    f"{STEPS} --eod-mask-loss": "--calculate-per-token-loss; --micro-batch-size 1; --null-tokenizer-eod-id 5",
    f"{STEPS} --null-tokenizer-pad-id 66": "--allow-ambiguous-pad-tokens",
    f"{STEPS} --decoupled-lr 1e-2": "--decoupled-min-lr 1e-2",
    f"{STEPS} --lr-warmup-iters 1": "--lr-warmup-init 1e-2",
    f"{STEPS} --lr-decay-style WSD --lr-wsd-decay-iters 2": "--lr-wsd-decay-style linear; --lr-wsd-decay-iters 1",
    f"{SAMPLES} --lr-decay-style WSD --lr-wsd-decay-samples 8": "--lr-wsd-decay-samples 4",
    f"{STEPS} {RAMP}": "--weight-decay-incr-style cosine; --start-weight-decay 1; --end-weight-decay 0",
    f"{STEPS} --data-path 1 a 1 corpus_text_document": "--mid-level-dataset-surplus 200",
    f"{STEPS} --eval-iters 1 --eval-interval 2": """--eval-interval 1; --eval-global-batch-size 2;
        --start-eval-at-iter 3; --full-validation; --skip-train; --fixed-validation""",
    PER_SPLIT: "--train-data-path b; --valid-data-path b; --test-data-path b",
    f"{PER_SPLIT} --valid-data-path a b": "--multiple-validation-sets",
    "--train-iters 1 --data-args-path a.txt": "--data-args-path b.txt",
    "--train-iters 1 --per-split-data-args-path a.json": "--per-split-data-args-path b.json",
    f"{STEPS} --load saved --ckpt-step 1": "--ckpt-step 2; --finetune; --no-load-optim",
    f"{STEPS} --load saved --ckpt-step 1 --train-iters 4": "--use-checkpoint-opt-param-scheduler",
    f"{STEPS} --config clipped.yaml": "--unset clip-grad",
    f"{DATA} --train-tokens 192": "--train-tokens 128",
    EXPERTS: """--num-experts 2; --moe-ffn-hidden-size 16; --moe-router-topk 3; --moe-router-score-function sigmoid;
        --moe-router-pre-softmax; --moe-router-topk-scaling-factor 2; --moe-shared-expert-intermediate-size 16;
        --moe-aux-loss-coeff 1; --moe-z-loss-coeff 1; --moe-expert-capacity-factor 0.5;
        --moe-router-load-balancing-type sinkhorn""",
    f"{EXPERTS} --num-layers 2": "--moe-layer-freq 2",
    f"{EXPERTS} --moe-router-num-groups 2": "--moe-router-group-topk 1",
    f"{EXPERTS} --moe-router-num-groups 2 --moe-router-group-topk 1": "--moe-router-num-groups 1",
    f"{EXPERTS} --moe-shared-expert-intermediate-size 16": "--moe-shared-expert-gate",
    f"{EXPERTS} --moe-expert-capacity-factor 0.5": "--moe-token-drop-policy position",
    f"{EXPERTS} --moe-router-score-function sigmoid --moe-router-bias-update-rate 1": "--moe-router-enable-expert-bias",
    BIASED: "--moe-router-bias-update-rate 1",
}
# Without the flag, each of these runs is refused.
PERMISSIONS = {
    f"{STEPS} --global-batch-size 5": "--decrease-batch-size-if-needed",
    f"{STEPS} --exp-avg-dtype bf16": "--use-precision-aware-optimizer",
    f"{STEPS} --load saved --ckpt-step 1 --lr 1e-3": "--override-opt-param-scheduler",
    f"{STEPS} --pretrained-checkpoint saved --squared-relu": "--use-checkpoint-args",
    f"{STEPS} --max-position-embeddings 8": "--max-position-embeddings 16",
    "--train-iters 1": "--mock-data",
}


@pytest.fixture(scope="module")
def numbers(tmp_path_factory):
    """What a run with these flags records, apart from its times."""

    @functools.cache
    def recorded(*flags):
        path = uuid.uuid4().hex
        with contextlib.redirect_stdout(io.StringIO()) as log:
            train(BASE, *flags, "--metrics-file", path)
        names = ("iteration", "lm_loss", "grad_norm", "learning_rate", "consumed_samples")
        values = [row.get(name) for kind in ("train", "valid", "test") for row in rows(path, kind) for name in names]
        return values + re.findall(r"loss scale: \S+", log.getvalue())

    folder = tmp_path_factory.mktemp("effects")
    with pytest.MonkeyPatch.context() as patch:
        patch.chdir(folder)
        write_corpus(folder)
        for name, stride in (("a", 3), ("b", 7)):
            write_dataset(name, [[token * stride % 66 for token in range(first, 50)] for first in range(30)])
            (folder / f"{name}.txt").write_text(name)
            (folder / f"{name}.json").write_text(json.dumps({"train": name}))
        (folder / "clipped.yaml").write_text("clip-grad: 0.01")
        train(BASE, STEPS, "--save saved --save-interval 1")
        yield recorded


def test_a_flag_without_effect_changes_no_number(numbers):
    assert numbers(STEPS, "--manual-gc --num-workers 3 --openai-gelu --rotary-base 100") == numbers(STEPS)


@pytest.mark.slow
@each_change(CHANGES)
def test_a_flag_changes_the_run(numbers, run, change):
    assert [] != numbers(run, change) != numbers(run)


@pytest.mark.parametrize(("run", "permission"), PERMISSIONS.items(), ids=PERMISSIONS.values())
def test_a_flag_lets_the_run_start(numbers, run, permission):
    with pytest.raises(UserError):
        numbers(run)
    assert numbers(run, permission)
