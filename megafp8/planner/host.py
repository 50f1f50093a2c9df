"""Refuse a run that cannot fit in its hosts' memory. The system would kill it without a word."""

import os
import re
import socket
from collections.abc import Sequence
from pathlib import Path

from megafp8.config import Config
from megafp8.console import size_text
from megafp8.data.memory import MAX_MEMORY_SHARE, node_bytes
from megafp8.errors import UserError

MEMINFO = Path("/proc/meminfo")
_BYTES = {"fp32": 4, "bf16": 2, "fp16": 2, "fp8": 1}


def require_room_to_offload(config: Config, host_bytes: Sequence[int], rank: int) -> None:
    """For every rank, before anything is allocated. `host_bytes` is one GPU's need, by pipeline rank.

    Pinned memory cannot be swapped out, so swap does not count.
    """
    first = rank - int(os.environ.get("LOCAL_RANK", "0"))
    if not any(host_bytes) or rank != first:
        return
    neighbours = range(first, first + int(os.environ.get("LOCAL_WORLD_SIZE", "1")))
    needed = sum(host_bytes[each * config.parallel.pp // config.parallel.world_size] for each in neighbours)
    if needed > MAX_MEMORY_SHARE * (total := node_bytes()):
        ranks = f"for its {len(neighbours)} ranks " if len(neighbours) > 1 else ""
        fixes = ["offload fewer parts", "keep the moments in FP8", "shard over more nodes with --use-megatron-fsdp"]
        if "activations" in config.parallel.offloaded:
            fixes.insert(0, "save fewer activations with --recompute-granularity full or a smaller --micro-batch-size")
        if config.checkpoint.async_save:
            fixes.insert(0, "drop --async-save, which copies the state")
        raise UserError(
            f"This run would run out of host memory: {socket.gethostname()} would hold {size_text(needed)} {ranks}for "
            f"offloading, over the limit of {MAX_MEMORY_SHARE:.0%} of its {size_text(total)}. Allow the job more "
            f"memory; or {'; or '.join(fixes)}. `megafp8 plan` gives the sizes."
        )


def fits_this_node(host_bytes: Sequence[int]) -> bool:
    """Whether it could hold as much for each of its ranks as the pipeline rank that needs most."""
    return int(os.environ.get("LOCAL_WORLD_SIZE", "1")) * max(host_bytes) <= MAX_MEMORY_SHARE * node_bytes()


def require_host_memory(config: Config) -> None:
    """For rank 0 of a run on the CPU, before anything is allocated."""
    if not MEMINFO.exists():
        return
    total = 1024 * sum(map(int, re.findall(r"^(?:Mem|Swap)Total: *(\d+) kB", MEMINFO.read_text(), re.MULTILINE)))
    needed = least_bytes(config, local_ranks=int(os.environ.get("LOCAL_WORLD_SIZE", "1")))
    if needed > total:
        raise UserError(
            f"This run would run out of host memory: the model takes at least {size_text(needed)} on this machine, "
            f"which has {size_text(total)}. Lower --num-layers, --hidden-size or the vocabulary, or train on GPUs."
        )


def least_bytes(config: Config, local_ranks: int) -> int:
    """A lower bound for the first node, so that no run that could fit is refused.

    It counts only the large matrices, with their gradients and moments. A dry run would be exact, but would add
    seconds to the start of every small run.
    """
    model, parallel = config.model, config.parallel
    blocks = [_block_bytes(config, has_experts) for has_experts in model.expert_layers]
    stages = [sum(blocks[layer] for layer in layers) for layers in parallel.stage_layers(model.num_layers)]
    least = min(sum(stages[rank :: parallel.pp]) for rank in range(parallel.pp))
    learned_positions = model.max_position_embeddings if model.position_embedding_type == "learned_absolute" else 0
    embeddings = (model.vocabulary + learned_positions) * model.hidden_size  # Of rank 0 alone.
    return int(local_ranks * least + embeddings / parallel.tp * _bytes_of_a_parameter(config, parallel.shard_ranks))


def _block_bytes(config: Config, has_experts: bool) -> float:
    """On one rank."""
    model, parallel = config.model, config.parallel
    if config.user_code.block:
        return 0.0
    matrices = 3 if model.swiglu else 2
    width = 2 * (model.num_attention_heads + model.kv_heads) * model.head_size
    experts = 0.0
    if has_experts:
        experts_width = matrices * (model.num_experts or 0) * model.expert_ffn_size / (parallel.ep * parallel.etp)
        experts = experts_width * _bytes_of_a_parameter(config, parallel.expert_shard_ranks)
    else:
        width += matrices * model.ffn_size
    return model.hidden_size * (experts + width / parallel.tp * _bytes_of_a_parameter(config, parallel.shard_ranks))


def _bytes_of_a_parameter(config: Config, shard_ranks: int) -> float:
    precision, optimizer, parallel = config.precision, config.optimizer, config.parallel
    weight: float = 1 if precision.fp8_param_gather else _BYTES[precision.dtype_name]
    if parallel.shards_weights:
        weight /= shard_ranks
    if config.eval.skip_train or config.user_code.optimizer or config.optimizer.freeze:
        return weight
    gradient = (2 if config.bf16_gradients else 4) / (shard_ranks if parallel.shards_gradients else 1)
    moments = _BYTES[optimizer.exp_avg_dtype] + (0 if optimizer.uses_muon else _BYTES[optimizer.exp_avg_sq_dtype])
    return weight + gradient + moments / shard_ranks
