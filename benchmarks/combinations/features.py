"""The features that a combination is drawn from, and the pairs of them that training refuses."""

import enum
from typing import NamedTuple


class Role(enum.Enum):
    MATHEMATICS = enum.auto()  # Every run of a combination has it.
    ROUNDING = enum.auto()  # All but the run in FP32 that the others are held to.
    EXECUTION = enum.auto()  # It may change nothing but rounding. One process lacks it, and each layout draws its own.


class Feature(NamedTuple):
    name: str
    chance: float  # Of being drawn, once its needs are met.
    spellings: tuple[str, ...] = ("",)  # One of them is drawn.
    needs: tuple[str, ...] = ()  # Features that come earlier.


class Axis(NamedTuple):
    """A combination has at most one of these features."""

    role: Role
    features: tuple[Feature, ...]


def _feature(name: str, chance: float, *spellings: str, needs: str = "") -> Feature:
    return Feature(name, chance, spellings or ("",), (needs,) if needs else ())


def _axes(role: Role, *axes: Feature | list[Feature]) -> list[Axis]:
    return [Axis(role, tuple(axis) if isinstance(axis, list) else (axis,)) for axis in axes]


_LLAMA = "--swiglu --normalization RMSNorm"
_ROPE = "--position-embedding-type rope"
_YARN = "--position-embedding-type yarn --rotary-scaling-factor 4 --yarn-original-max-position-embeddings 8"
_MODEL = _axes(
    Role.MATHEMATICS,
    [
        _feature("GPT", 0.3, "", "", "--no-bias-gelu-fusion", "--apply-layernorm-1p", "--squared-relu"),
        _feature("Llama", 0.7, f"{_LLAMA} {_ROPE}", f"{_LLAMA} {_ROPE}", f"{_LLAMA} {_ROPE} --apply-layernorm-1p"),
    ],
    # At 128 an embedding's moments are FP8 too, and the MLP has more than one block of a blockwise scale.
    _feature("wide", 0.12, "--hidden-size 128 --ffn-hidden-size 160", "--kv-channels 16 --ffn-hidden-size 256"),
    [
        _feature("GQA", 0.35, "--group-query-attention --num-query-groups 2"),
        _feature("one K/V head", 0.15, "--group-query-attention --num-query-groups 1"),
    ],
    _feature("QK norm", 0.25, "--qk-layernorm"),
    [
        _feature("biases", 0.3),
        _feature("QKV bias", 0.15, "--disable-bias-linear --add-qkv-bias"),
        _feature("no biases", 0.55, "--disable-bias-linear"),
    ],
    [_feature("tied", 0.5), _feature("untied", 0.5, "--untie-embeddings-and-output-weights")],
    _feature("window", 0.2, "--window-size 5,0", "--window-size 3,0 --window-attn-skip-freq 2"),
    [
        _feature("YaRN", 0.15, _YARN, f"{_YARN} --mscale 0.7 --no-yarn-correction-range-round-to-int"),
        _feature(
            "other RoPE",
            0.15,
            f"{_ROPE} --rotary-interleaved",
            f"{_ROPE} --rotary-percent 0.5",
            f"{_ROPE} --no-rope-freq 2",
            f"{_ROPE} --use-rope-scaling",
            f"{_ROPE} --rotary-seq-len-interpolation-factor 2",
        ),
    ],
    _feature("FP32 residual", 0.2, "--fp32-residual-connection"),
    _feature("hidden dropout", 0.3, "--hidden-dropout 0.2"),
    _feature("attention dropout", 0.1, "--attention-dropout 0.2"),
)

_FOUR = "--num-experts 4"
_SHARED = "--moe-shared-expert-intermediate-size 48"
_BALANCING = "--moe-router-load-balancing-type"
_EXPERTS = _axes(
    Role.MATHEMATICS,
    _feature("experts", 0.4, _FOUR, f"{_FOUR} --moe-layer-freq 2", "--num-experts 8 --moe-ffn-hidden-size 24"),
    [
        _feature(
            "softmax routing",
            0.55,
            "",
            "",
            "--moe-router-pre-softmax",
            "--moe-router-pre-softmax --moe-router-topk 1",
            needs="experts",
        ),
        _feature(
            "sigmoid routing",
            0.45,
            "--moe-router-score-function sigmoid --moe-router-topk-scaling-factor 1.5",
            "--moe-router-score-function sigmoid --moe-router-num-groups 2 --moe-router-group-topk 1",
            "--moe-router-score-function sqrtsoftplus --moe-router-topk 3",
            needs="experts",
        ),
    ],
    [
        _feature(
            "balancing loss",
            0.4,
            "--moe-aux-loss-coeff 0.1",
            f"{_BALANCING} seq_aux_loss --moe-aux-loss-coeff 0.1",
            f"{_BALANCING} aux_loss seq_aux_loss --moe-aux-loss-coeff 0.05 0.1 --moe-z-loss-coeff 0.01",
            needs="experts",
        ),
        _feature("global balancing", 0.2, f"{_BALANCING} global_aux_loss --moe-aux-loss-coeff 0.1", needs="experts"),
        _feature("Sinkhorn", 0.2, f"{_BALANCING} sinkhorn", needs="experts"),
    ],
    _feature("expert bias", 0.4, "--moe-router-enable-expert-bias", needs="experts"),
    _feature("shared expert", 0.4, _SHARED, f"{_SHARED} --moe-shared-expert-gate", needs="experts"),
    _feature(
        "capacity",
        0.2,
        "--moe-expert-capacity-factor 1",
        "--moe-expert-capacity-factor 0.8 --moe-token-drop-policy position",
        needs="experts",
    ),
)

_MUON = "--optimizer muon --muon-extra-scale-factor 0.2 --muon-fp32-matmul-prec high"
_TRAINING = _axes(
    Role.MATHEMATICS,
    _feature("Muon", 0.3, _MUON, f"{_MUON} --muon-nesterov", f"{_MUON} --muon-no-split-qkv"),
    _feature("blockwise Muon", 0.25, "--muon-tp-mode blockwise", needs="Muon"),
    _feature("clipping", 0.4, "--clip-grad 0.5"),
    _feature("z-loss", 0.2, "--z-loss-coeff 0.01"),
    [
        _feature("SFT", 0.2, "--sft", "--sft", "--sft --sft-no-packing"),
        _feature(
            "document masks",
            0.3,
            "--reset-attention-mask --reset-position-ids --eod-mask-loss",
            "--reset-attention-mask --eod-mask-loss --calculate-per-token-loss",
        ),
    ],
    _feature("pretrained", 0.15),  # It starts from another run's weights.
    [
        _feature("frozen ends", 0.1, "--freeze embedding", r"--freeze embedding layers\.0\.", "--freeze layers"),
        _feature("frozen parts", 0.15, r"--freeze \.k\. \.up\.", "--freeze norm", r"--freeze layers\.1\. \.q\."),
        _feature("frozen experts", 0.2, r"--freeze experts\.[12]\.", "--freeze router", needs="experts"),
    ],
    # `extensions.py` builds these from their names.
    [_feature("own layers", 0.15), _feature("own activation", 0.1)],
    _feature("own loss", 0.15),
    _feature("own optimizer", 0.15),
)

_NARROW = "--use-precision-aware-optimizer"
_PRECISION = _axes(
    Role.ROUNDING,
    [
        _feature("FP32", 0.35),
        _feature("BF16", 0.52, "--bf16"),
        _feature("FP16", 0.13, "--fp16 --initial-loss-scale 128 --loss-scale-window 2"),
    ],
    _feature("FP8", 0.4, "--fp8-format hybrid", "--fp8-format e4m3"),
    [
        _feature("tensorwise", 0.3, needs="FP8"),
        _feature(
            "delayed", 0.4, "--fp8-recipe delayed", "--fp8-amax-history-len 3 --fp8-amax-compute-algo max", needs="FP8"
        ),
        _feature("blockwise", 0.3, "--fp8-recipe blockwise", needs="FP8"),
    ],
    _feature(
        "BF16 layers",
        0.3,
        "--first-last-layers-bf16 --num-layers-at-end-in-bf16 0",
        "--bf16-layers qkv down",
        r"--bf16-layers layers\.0\..*mlp_in",
        "--no-fp8-wgrad",
        needs="FP8",
    ),
    [
        _feature("FP8 activations", 0.1, "--fp8-activations"),  # With FP8 they are on anyway.
        _feature("16-bit activations", 0.25, "--no-fp8-activations", needs="FP8"),
    ],
    _feature(
        "narrow moments",
        0.2,
        f"{_NARROW} --exp-avg-dtype fp8 --exp-avg-sq-dtype fp8",
        f"{_NARROW} --exp-avg-dtype fp8 --exp-avg-sq-dtype fp8",
        f"{_NARROW} --exp-avg-dtype bf16 --exp-avg-sq-dtype bf16",
    ),
    _feature(
        "BF16 gradients",
        0.3,
        f"{_NARROW} --main-grads-dtype bf16",
        f"{_NARROW} --main-grads-dtype bf16 --grad-reduce-method reduce-scatter",
    ),
    _feature("Muon in BF16", 0.4, "--muon-fp32-matmul-prec medium", needs="Muon"),
)

# `Layout` says which of these a layout has. "copies" are ranks that hold the same weights, under DP or CP.
SIZES = "TP", "CP", "PP", "DP", "EP", "ETP", "copies"

_FULL, _SELECTIVE = "--recompute-granularity full", "--recompute-granularity selective"
_STRATEGY = "--data-parallel-sharding-strategy"
_EXECUTION = _axes(
    Role.EXECUTION,
    [_feature("SP", 0.7, "--sequence-parallel", needs="TP"), _feature("no SP", 0.3, needs="TP")],
    _feature("TP overlap", 0.45, "--tp-comm-overlap", needs="SP"),
    _feature("virtual stages", 0.4, "--num-virtual-stages-per-pipeline-rank 2", needs="PP"),
    _feature(
        "uneven stages",
        0.4,
        "--decoder-first-pipeline-num-layers {fewest}",
        "--decoder-last-pipeline-num-layers {fewest}",
        "--account-for-embedding-in-pipeline-split",
        "--account-for-loss-in-pipeline-split",
        needs="PP",
    ),
    [
        _feature(
            "sharded state",
            0.3,
            "--use-distributed-optimizer",
            "--use-distributed-optimizer --num-distributed-optimizer-instances {instances}",
            needs="copies",
        ),
        _feature("sharded gradients", 0.2, f"{_STRATEGY} optim_grads", needs="copies"),
        _feature(
            "sharded weights",
            0.3,
            "--use-megatron-fsdp",
            "--use-megatron-fsdp --num-distributed-optimizer-instances {instances}",
            needs="copies",
        ),
    ],
    _feature("small buckets", 0.4, "--ddp-bucket-size 3000"),
    _feature("offloaded state", 0.25, "optimizer"),  # These four are the values of one --offload.
    _feature("offloaded activations", 0.2, "activations"),
    _feature("offloaded gradients", 0.2, "gradients"),
    _feature("offloaded weights", 0.2, "weights"),
    [
        _feature(
            "full recomputation",
            0.25,
            _FULL,
            f"{_FULL} --recompute-method uniform --recompute-num-layers 2",
            f"{_FULL} --recompute-method block --recompute-num-layers 1",
        ),
        _feature("selective recomputation", 0.25, _SELECTIVE, f"{_SELECTIVE} --recompute-modules core_attn mlp moe"),
    ],
    _feature("FP8 param gather", 0.4, "--fp8-param-gather", needs="FP8"),
    _feature("weight cache", 0.4, "--fp8-weight-cache", "--fp8-weight-cache-layers 1", needs="FP8"),
    _feature("FP8 audit", 0.15, "--fp8-audit-interval 1", needs="FP8"),
    _feature("layer statistics", 0.15, "--layer-stats-interval 2"),
    _feature("background saves", 0.2, "--async-save"),
)

AXES = (*_MODEL, *_EXPERTS, *_TRAINING, *_PRECISION, *_EXECUTION)
ROLES = {feature.name: axis.role for axis in AXES for feature in axis.features}

# Features that are refused together, and the words by which the message must name them.
REFUSED = {
    ("experts", "no SP"): ("--num-experts", "--tensor-model-parallel-size", "--sequence-parallel"),
    ("experts", "own activation"): ("--num-experts", "core="),
    ("expert bias", "softmax routing"): ("--moe-router-enable-expert-bias", "--moe-router-score-function"),
    ("expert bias", "Sinkhorn"): ("--moe-router-enable-expert-bias", "sinkhorn"),
    ("shared expert", "biases"): ("--moe-shared-expert-intermediate-size", "--disable-bias-linear"),
    ("BF16 gradients", "FP32"): ("--main-grads-dtype", "--bf16"),
    ("BF16 gradients", "FP16"): ("--main-grads-dtype", "--fp16"),
    ("blockwise Muon", "TP", "one K/V head"): ("--muon-tp-mode", "--tensor-model-parallel-size", "--num-query-groups"),
}
