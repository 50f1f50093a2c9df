"""Refuse a run on the CPU whose model cannot fit in this machine. The system would kill it without a word."""

import os
import re
from pathlib import Path

from megafp8.config import Config
from megafp8.console import size_text
from megafp8.errors import UserError

MEMINFO = Path("/proc/meminfo")
_BYTES = {"fp32": 4, "bf16": 2, "fp16": 2, "fp8": 1}


def require_host_memory(config: Config) -> None:
    """For rank 0, before anything is allocated."""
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
    model, parallel, user_code = config.model, config.parallel, config.user_code
    attention = 2 * (model.num_attention_heads + model.kv_heads) * model.head_size
    block = 0 if user_code.block else model.hidden_size * (attention + (3 if model.swiglu else 2) * model.ffn_size)
    stages = parallel.stage_layers(model.num_layers)
    fewest_layers = min(sum(map(len, stages[rank :: parallel.pp])) for rank in range(parallel.pp))
    learned_positions = model.max_position_embeddings if model.position_embedding_type == "learned_absolute" else 0
    embeddings = (model.vocabulary + learned_positions) * model.hidden_size  # Of rank 0 alone.
    parameters = (local_ranks * fewest_layers * block + embeddings) / parallel.tp
    return int(parameters * _bytes_of_a_parameter(config))


def _bytes_of_a_parameter(config: Config) -> float:
    precision, optimizer, parallel = config.precision, config.optimizer, config.parallel
    weight = 1 if precision.fp8_param_gather else _BYTES[precision.dtype_name]
    if config.eval.skip_train or config.user_code.optimizer:
        return weight
    gradient = 2 if config.bf16_gradients else 4
    moments = _BYTES[optimizer.exp_avg_dtype] + _BYTES[optimizer.exp_avg_sq_dtype]
    shards = parallel.dp * parallel.cp if parallel.use_distributed_optimizer else 1
    return weight + gradient + moments / shards
