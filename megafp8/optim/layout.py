"""Which parameters share a bucket."""

from collections.abc import Mapping

from megafp8.config import Config
from megafp8.model import GPT, Parameter, Runtime
from megafp8.optim.bucket import Bucket
from megafp8.optim.rule import UpdateRule
from megafp8.optim.storage import LARGE, Storage
from megafp8.optim.sums import Sums


def make_buckets(model: GPT, rules: Mapping[Parameter, UpdateRule], config: Config, runtime: Runtime) -> list[Bucket]:
    """In the order that the forward pass needs them.

    The small parameters come first, from all stages together. The large ones follow in their order of use: a vocabulary
    matrix alone, and each block's in buckets of about `--ddp-bucket-size` elements, with its routed experts' last.
    Offloading has no say in this, since other buckets would give other roundings.
    """
    storages = {each: Storage.of(each, rules.get(each), config, runtime.grid) for each in model.parameters}
    small = [parameter for parameter in model.parameters if parameter.kind not in LARGE]
    # Side by side, those whose gradients the same ranks must sum take one collective.
    small.sort(key=lambda parameter: [(piece.partial, piece.replicas.name) for piece in parameter.pieces])
    by_storage: dict[Storage, list[Parameter]] = {}
    for parameter in small:
        by_storage.setdefault(storages[parameter], []).append(parameter)
    members = list(by_storage.values())

    placed = set(small)
    for parameters in (part for stage in model.stages for part in stage.parameters_by_part):
        room = 0
        for parameter in sorted(parameters, key=lambda each: runtime.grid.is_for_experts(each.data_parallel)):
            if parameter in placed:
                continue
            placed.add(parameter)
            if room <= 0 or storages[parameter] != storages[members[-1][0]]:
                members.append([])
                room = config.parallel.ddp_bucket_size
            members[-1].append(parameter)
            room -= parameter.numel
    sums = Sums(runtime.kernels, all_to_all=config.parallel.grad_reduce_method == "all-to-all")
    return [Bucket(parameters, storages[parameters[0]], sums, runtime) for parameters in members]
