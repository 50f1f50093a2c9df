"""Which parameters share a bucket, and in what types it keeps them."""

from collections.abc import Mapping

import torch

from megafp8.config import Config
from megafp8.model import GPT, Parameter, Runtime
from megafp8.optim.bucket import Bucket, Storage
from megafp8.optim.rule import UpdateRule


def make_buckets(model: GPT, rules: Mapping[Parameter, UpdateRule], config: Config, runtime: Runtime) -> list[Bucket]:
    """In the order that the forward pass needs them.

    The small parameters come first, from all stages together. The large ones follow in their order of use: a vocabulary
    matrix alone, and the others in buckets of about `--ddp-bucket-size` elements.
    """
    storages = {parameter: _storage(parameter, rules.get(parameter), config) for parameter in model.parameters}
    small = [parameter for parameter in model.parameters if parameter.kind not in ("matrix", "words")]
    # Side by side, those whose gradients the same ranks must sum take one collective.
    small.sort(key=lambda parameter: [(piece.partial, piece.replicas.name) for piece in parameter.pieces])
    by_storage: dict[Storage, list[Parameter]] = {}
    for parameter in small:
        by_storage.setdefault(storages[parameter], []).append(parameter)
    members = list(by_storage.values())

    placed = set(small)
    for stage in model.stages:
        room = 0  # A bucket ends with its stage, or it would wait for another stage's backward pass.
        for parameter in stage.parameters:
            if parameter in placed:
                continue
            placed.add(parameter)
            if room <= 0 or parameter.kind == "words" or storages[parameter] != storages[members[-1][0]]:
                members.append([])
                room = 0 if parameter.kind == "words" else config.parallel.ddp_bucket_size
            members[-1].append(parameter)
            room -= parameter.numel
    sharded = config.parallel.use_distributed_optimizer
    return [Bucket(parameters, storages[parameters[0]], sharded, runtime) for parameters in members]


def _storage(parameter: Parameter, rule: UpdateRule | None, config: Config) -> Storage:
    """`rule` is None if the parameter does not train."""
    fp8_weights = parameter.in_fp8_gemm and fp8_gather_obstacle(config) is None
    if rule is None:
        return Storage(parameter.data_parallel, grads=None, slots=(), fp8_weights=fp8_weights)
    # An embedding row's gradient is the sum of many small ones, which BF16 would drop.
    grads = torch.bfloat16 if config.bf16_gradients and parameter.kind == "matrix" else torch.float32
    return Storage(parameter.data_parallel, grads, rule.slots(parameter), fp8_weights)


def fp8_gather_obstacle(config: Config) -> str | None:
    """Why weights are not held in FP8, or None if they are.

    Holding them so saves all but one byte of every weight, and costs a shard of them in the model's type.
    """
    precision, parallel = config.precision, config.parallel
    if not precision.fp8_param_gather or not precision.fp8_format:
        return "it needs --fp8-format"
    if precision.recipe == "blockwise":
        return "a shard cannot scale whole 128 x 128 blocks"
    if not parallel.use_distributed_optimizer or parallel.dp * parallel.cp <= 2:
        return "it saves memory only with --use-distributed-optimizer on more than two data-parallel ranks"
    return None
