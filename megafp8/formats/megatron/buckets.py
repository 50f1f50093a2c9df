"""Give names to the flat buckets in which Megatron's distributed optimizer saves its state (`dp_reshardable`).

Each model-parallel rank has a buffer for each virtual stage, and another where that stage has FP8 parameters. A buffer
holds the rank's shards of the stage's parameters, last first, each at a multiple of 64 elements, and is cut into
buckets between them. So one walk backwards through the whole model, along the stages' buckets, places every parameter.
It needs neither the bucket size nor the layers of each stage.

Under expert parallelism the routed experts belong to a second optimizer, with ranks and buffers of its own, and take
a second walk. Otherwise they lie among the rest.
"""

import itertools
import math
import re
from collections import defaultdict
from collections.abc import Collection, Iterator
from typing import NamedTuple

from megafp8.arithmetic import round_up
from megafp8.checkpoint.lazy import Lazy, unflattened
from megafp8.config import ModelConfig
from megafp8.formats.megatron.names import EMBEDDING, OUTPUT, State, from_shards, is_routed, split_axis, tensor_map
from megafp8.formats.settings import Settings

BUCKET_KEY = re.compile(
    r"(?:chained_(?P<chain>[01])\.)?optimizer\.distributed\.dp_group_idx_(?P<rank>\d+)\.gbuf_idx_(?P<buffer>\d+)"
    r"\.dtype_(?P<types>.+)\.bucket_idx_(?P<bucket>\d+)\.(?P<kind>\w+)"
)
# The order in which a layer makes its parameters. "q" and "up" stand for the fused tensors that hold them.
_ATTENTION_ORDERS = [
    ("attention_out", "attention_norm", "q", "q_norm", "k_norm", "mlp_norm"),  # Transformer Engine's.
    ("attention_norm", "attention_out", "q", "q_norm", "k_norm", "mlp_norm"),
]
_MLP = "up", "down"
_ALIGNMENT = 64


class BucketId(NamedTuple):
    of_experts: bool
    rank: int  # TP rank + TP size * pipeline rank. For the experts, ETP rank + ETP size * (EP rank + EP size * that).
    buffer: int
    bucket: int
    is_fp8: bool

    @classmethod
    def of(cls, key: re.Match[str]) -> "BucketId":
        numbers = int(key["rank"]), int(key["buffer"]), int(key["bucket"])
        return cls(key["chain"] == "1", *numbers, is_fp8="uint8" in key["types"])


class Arrangement(NamedTuple):
    """All that decides where a parameter lies."""

    tp: int
    etp: int
    ep: int
    attention: tuple[str, ...]
    grouped: bool  # Grouped GEMM makes all of a layer's first matrices before any second one.


Bucket = dict[str, Lazy]  # The masters and the moments, by kind.
Buckets = dict[BucketId, Bucket]
Shapes = dict[str, tuple[int, ...]]  # By key, in the order of the parameters.


class Mismatch(Exception):
    """The optimizer's state does not fit the weights."""


def arrangements(buckets: Buckets, args: Settings, model: ModelConfig) -> Iterator[Arrangement]:
    """Those that the arguments leave open, the likeliest first."""

    def sizes(key: str, ranks: int) -> list[int]:
        return [args.count(key)] if key in args.values else [n for n in range(1, ranks + 1) if ranks % n == 0]

    expert_ranks = {each.rank for each in buckets if each.of_experts}
    for tp in sizes("tensor_model_parallel_size", _count_dense_ranks(buckets)):
        if not any(model.expert_layers):
            yield from (Arrangement(tp, tp, 1, attention, grouped=False) for attention in _ATTENTION_ORDERS)
            continue
        etps = sizes("expert_tensor_parallel_size", len(expert_ranks) or tp)
        eps = sizes("expert_model_parallel_size", len(expert_ranks)) if expert_ranks else [1]
        grouped = args.switch("moe_grouped_gemm")
        for rest in itertools.product(etps, eps, _ATTENTION_ORDERS, (grouped, not grouped)):
            yield Arrangement(tp, *rest)


def unpack(
    buckets: Buckets, weights: dict[str, Lazy], model: ModelConfig, arrangement: Arrangement, fp8: Collection[str]
) -> State:
    """The state of each of the `weights` that is a parameter. Those named in `fp8` were FP8 parameters."""
    has_fp8 = any(each.is_fp8 for each in buckets)
    shards: dict[str, list[Bucket]] = defaultdict(list)
    for of_experts, by_rank in _holdings(buckets, weights, model, arrangement).items():
        for (rank, shapes), is_fp8 in itertools.product(enumerate(by_rank), (False, True)):
            own = [each for each in buckets if each.of_experts == of_experts and each.rank % len(by_rank) == rank]
            ordered = _last_stage_first([each for each in own if each.is_fp8 == is_fp8])
            held = {key: shape for key, shape in shapes.items() if (has_fp8 and key in fp8) == is_fp8}
            for key, shard in _walk([buckets[each] for each in ordered], held):
                shards[key].append(shard)
    state: State = defaultdict(dict)
    for key, ranks in shards.items():
        if is_routed(key):  # Where ETP is below TP, the other ranks may hold copies.
            ranks = ranks[: arrangement.etp]
        for kind in ranks[0]:
            state[kind][key] = from_shards(key, [rank[kind] for rank in ranks], model.swiglu)
    return state


def _count_dense_ranks(buckets: Buckets) -> int:
    return len({each.rank for each in buckets if not each.of_experts})


def _holdings(
    buckets: Buckets, weights: dict[str, Lazy], model: ModelConfig, arrangement: Arrangement
) -> dict[bool, list[Shapes]]:
    """By `of_experts` and by the rank within a pipeline stage, the shards that it holds in all the stages."""
    tp, etp, ep, *_ = arrangement

    def shapes(experts: range) -> Shapes:
        keys = [key for key in _keys(model, arrangement, experts) if key in weights]
        return {key: _shard_shape(key, weights[key].shape, etp if is_routed(key) else tp) for key in keys}

    count, apart = model.num_experts or 0, any(each.of_experts for each in buckets)
    if count % ep or (not apart and tp % etp):
        raise Mismatch(f"they cannot have been saved at TP {tp}, ETP {etp} and EP {ep}")
    dense = shapes(range(0 if apart else count))
    if model.tied and _count_dense_ranks(buckets) > tp:  # The last stage trains a copy of the embedding.
        dense[OUTPUT] = dense[EMBEDDING]
    routed = []
    for rank in range(ep if apart else 0):
        own = shapes(range(rank * count // ep, (rank + 1) * count // ep))
        routed += [{key: shape for key, shape in own.items() if is_routed(key)}] * etp
    return {False: [dense] * tp, True: routed}


def _keys(model: ModelConfig, arrangement: Arrangement, experts: range) -> list[str]:
    """Of all the parameters that such a model may have on a rank with these experts, as Megatron lists them."""
    if arrangement.grouped:
        routed = [f"experts.{expert}.{part}" for part in _MLP for expert in experts]
    else:
        routed = [f"experts.{expert}.{part}" for expert in experts for part in _MLP]
    mixture = ["router", *routed, "shared_gate", *(f"shared.{part}" for part in _MLP)]
    layers = [
        f"layers.{layer}.{part}"
        for layer, has_experts in enumerate(model.expert_layers)
        for part in (*arrangement.attention, *(mixture if has_experts else _MLP))
    ]
    table = tensor_map(model)
    parts = ["embedding", "positions", *layers, "final_norm", *(() if model.tied else ("output",))]
    return [table.key(f"{part}.{kind}") for part in parts for kind in ("weight", "bias")]


def _shard_shape(key: str, whole: tuple[int, ...], tp: int) -> tuple[int, ...]:
    axis = split_axis(key)
    if axis is not None and whole[axis] % tp:
        raise Mismatch(f"{tp} ranks cannot share {key}")
    return tuple(length // tp if at == axis else length for at, length in enumerate(whole))


def _last_stage_first(buckets: list[BucketId]) -> list[BucketId]:
    """The model runs through virtual stage 0 of every pipeline rank, then through stage 1, and so on.

    A stage without experts has no buffer for them. Such stages are a model's first, so theirs count from its end.
    """
    buffers: dict[int, list[int]] = defaultdict(list)
    for each in sorted(buckets):
        if each.buffer not in buffers[each.rank]:
            buffers[each.rank].append(each.buffer)

    def place(each: BucketId) -> tuple[int, int, int]:
        stage = buffers[each.rank].index(each.buffer)
        if each.of_experts:
            stage -= len(buffers[each.rank])
        return -stage, -each.rank, each.bucket

    return sorted(buckets, key=place)


def _walk(buckets: list[Bucket], shapes: Shapes) -> Iterator[tuple[str, Bucket]]:
    """Each parameter's shard. Together they must fill the buckets."""
    left = list(shapes)
    for bucket in buckets:
        length, offset = min(flat.shape[0] for flat in bucket.values()), 0
        while offset < length:
            if not left:
                raise Mismatch("the buckets hold more than the model")
            key = left.pop()
            end = offset + math.prod(shapes[key])
            if end > length:
                raise Mismatch(f"a bucket ends inside {key}")
            yield key, {kind: unflattened(flat, offset, shapes[key]) for kind, flat in bucket.items()}
            offset = round_up(end, _ALIGNMENT)
    if left:
        raise Mismatch(f"the buckets end before {left[-1]}")
