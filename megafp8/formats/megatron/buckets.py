"""Give names to the flat buckets in which Megatron's distributed optimizer saves its state (`dp_reshardable`).

Each model-parallel rank has a buffer for each virtual stage, and another where that stage has FP8 parameters. A buffer
holds the rank's shards of the stage's parameters, last first, each at a multiple of 64 elements, and is cut into
buckets between them. So one walk backwards through the whole model, along the stages' buckets, places every parameter.
It needs neither the bucket size nor the layers of each stage.
"""

import math
import re
from collections import defaultdict
from collections.abc import Collection, Iterator, Sequence
from typing import NamedTuple

from megafp8.arithmetic import round_up
from megafp8.checkpoint.lazy import Lazy, unflattened
from megafp8.config import ModelConfig
from megafp8.formats.megatron.names import EMBEDDING, OUTPUT, State, from_shards, split_axis, tensor_map

BUCKET_KEY = re.compile(
    r"(?:chained_0\.)?optimizer\.distributed\.dp_group_idx_(?P<rank>\d+)\.gbuf_idx_(?P<buffer>\d+)"
    r"\.dtype_(?P<types>.+)\.bucket_idx_(?P<bucket>\d+)\.(?P<kind>\w+)"
)
# The order in which a layer makes its parameters. "q" and "up" stand for the fused tensors that hold them.
ORDERS = [
    ("attention_out", "attention_norm", "q", "q_norm", "k_norm", "mlp_norm", "up", "down"),  # Transformer Engine's.
    ("attention_norm", "attention_out", "q", "q_norm", "k_norm", "mlp_norm", "up", "down"),
]
_ALIGNMENT = 64


class BucketId(NamedTuple):
    rank: int  # TP rank + TP size * pipeline rank.
    buffer: int
    bucket: int
    is_fp8: bool

    @classmethod
    def of(cls, key: re.Match[str]) -> "BucketId":
        return cls(int(key["rank"]), int(key["buffer"]), int(key["bucket"]), is_fp8="uint8" in key["types"])


Bucket = dict[str, Lazy]  # The masters and the moments, by kind.
Buckets = dict[BucketId, Bucket]


class Mismatch(Exception):
    """The optimizer's state does not fit the weights."""


def count_ranks(buckets: Buckets) -> int:
    return len({each.rank for each in buckets})


def unpack(
    buckets: Buckets, weights: dict[str, Lazy], model: ModelConfig, order: Sequence[str], tp: int, fp8: Collection[str]
) -> State:
    """The state of each of the `weights`, as `tp` shards side by side. Those named in `fp8` were FP8 parameters."""
    shapes = {key: _shard_shape(key, weights[key].shape, tp) for key in _keys(model, order) if key in weights}
    if model.tied and count_ranks(buckets) > tp:  # The last stage trains a copy of the embedding.
        shapes[OUTPUT] = shapes[EMBEDDING]
    has_fp8 = any(each.is_fp8 for each in buckets)
    shards: dict[str, list[Bucket]] = defaultdict(list)
    for tp_rank in range(tp):
        for is_fp8 in False, True:
            own = {key: shape for key, shape in shapes.items() if (has_fp8 and key in fp8) == is_fp8}
            for key, shard in _walk(_last_stage_first(buckets, tp_rank, tp, is_fp8), own):
                shards[key].append(shard)
    state: State = defaultdict(dict)
    for key, ranks in shards.items():
        for kind in ranks[0]:
            state[kind][key] = from_shards(key, [rank[kind] for rank in ranks])
    return state


def _keys(model: ModelConfig, order: Sequence[str]) -> list[str]:
    """Of all the parameters that such a model may have, as Megatron lists them."""
    layers = [f"layers.{layer}.{part}" for layer in range(model.num_layers) for part in order]
    table = tensor_map(model)
    parts = ["embedding", "positions", *layers, "final_norm", *(() if model.tied else ("output",))]
    return [table.key(f"{part}.{kind}") for part in parts for kind in ("weight", "bias")]


def _shard_shape(key: str, whole: tuple[int, ...], tp: int) -> tuple[int, ...]:
    axis = split_axis(key)
    if axis is not None and whole[axis] % tp:
        raise Mismatch(f"{tp} ranks cannot share {key}")
    return tuple(length // tp if at == axis else length for at, length in enumerate(whole))


def _last_stage_first(buckets: Buckets, tp_rank: int, tp: int, is_fp8: bool) -> list[Bucket]:
    """The model runs through virtual stage 0 of every pipeline rank, then through stage 1, and so on."""
    own = sorted(each for each in buckets if each.rank % tp == tp_rank and each.is_fp8 == is_fp8)
    buffers: dict[int, list[int]] = defaultdict(list)
    for each in own:
        if each.buffer not in buffers[each.rank]:
            buffers[each.rank].append(each.buffer)
    own.sort(key=lambda each: (-buffers[each.rank].index(each.buffer), -each.rank, each.bucket))
    return [buckets[each] for each in own]


def _walk(buckets: list[Bucket], shapes: dict[str, tuple[int, ...]]) -> Iterator[tuple[str, Bucket]]:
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
