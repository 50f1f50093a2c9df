"""Dry-run a model's embedding, one block and its head apart, so that any layout can be priced from their sums."""

import dataclasses
import functools
from dataclasses import dataclass
from typing import Any, Literal

from megafp8.config import Config, ModelConfig
from megafp8.config.parallel import GRADIENTS, WEIGHTS
from megafp8.engine.memory import MemoryUse
from megafp8.engine.shelves import ACTIVATIONS
from megafp8.extension.definition import Extension
from megafp8.hardware import Gpu
from megafp8.optim.muon.matrices import Task
from megafp8.optim.optimizer import STOCHASTIC_ABOVE
from megafp8.optim.storage import fp8_gather_obstacle
from megafp8.parallel.host import TO_HOST
from megafp8.planner.dry_run.meter import Work
from megafp8.planner.dry_run.repeats import Effect
from megafp8.planner.dry_run.step import ROUNDS, DryRun, dry_run

Kind = Literal["embedding", "block", "head"]
_KINDS = "embedding", "block", "head"  # As the ranks of a pipeline.
_PASSES = ROUNDS  # The fewest microbatches that have a typical one between the first and the last.

NO_RECOMPUTATION: dict[str, Any] = dict(
    recompute_granularity=None,
    recompute_method=None,
    recompute_num_layers=1,
    recompute_modules=(),
    moe_layer_recompute=False,
)
EVEN_PIPELINE: dict[str, Any] = dict(
    num_virtual_stages_per_pipeline_rank=None,
    num_layers_per_virtual_pipeline_stage=None,
    decoder_first_pipeline_num_layers=None,
    decoder_last_pipeline_num_layers=None,
    account_for_embedding_in_pipeline_split=False,
    account_for_loss_in_pipeline_split=False,
)
_THREE_STAGES = EVEN_PIPELINE | dict(
    num_layers=1,
    pipeline_model_parallel_size=len(_KINDS),
    decoder_first_pipeline_num_layers=0,
    decoder_last_pipeline_num_layers=0,
    first_last_layers_bf16=False,
    fp8_weight_cache_layers=None,
    fp8_audit_interval=None,
    global_batch_size=None,
    notes=(),
)
_BLOCKS_ONLY = NO_RECOMPUTATION | dict(
    fp8_format=None,
    fp8_activations=None,
    bf16_layers=(),
    fp8_weight_cache=False,
    fp8_param_gather=False,
)
_DENSE = dict(num_experts=None, expert_model_parallel_size=1, expert_tensor_parallel_size=None)
_FP32_GRADIENTS = dict(main_grads_dtype="fp32", grad_reduce_in_bf16=False, use_precision_aware_optimizer=False)
_FP32_MOMENTS = dict(exp_avg_dtype="fp32", exp_avg_sq_dtype="fp32")
_SHARDED_STATE = dict(use_distributed_optimizer=True, num_distributed_optimizer_instances=1)


@dataclass(frozen=True)
class Part:
    forward: Effect  # Of one microbatch.
    backward: Effect
    state: MemoryUse
    once: Work  # What a step does besides: exchange the gradients, update and gather the weights.
    neighbour_bytes: int  # What is streamed of it while the passes are in the parts before and after it.
    muon_matrices: tuple[Task, ...]


class Parts:
    """Remembers its dry runs for one GPU. Settings that a run cannot depend on are reset, so that it serves many."""

    def __init__(self, gpu: Gpu) -> None:
        self.gpu = gpu
        self._runs: dict[tuple[Config, Kind, int], DryRun] = {}
        self._parts: dict[tuple[Config, Kind, int], Part] = {}

    def of(self, config: Config, kind: Kind, microbatches: int, layer: int = 0) -> Part:
        """A block is built as the one of number `layer` would be."""
        parallel, is_block = config.parallel, kind == "block"
        if config.user_code.block:
            config = config.replace(user_code=_with_one_block(config.user_code, layer, config.model.num_layers))
        replica = len(_KINDS) * parallel.tp * parallel.cp
        long = is_block and config.bf16_gradients and microbatches > STOCHASTIC_ABOVE
        count = STOCHASTIC_ABOVE + 1 if long else _PASSES
        alone = config.replace(**_THREE_STAGES, **_attention_of(config.model, layer), world_size=replica * parallel.dp)
        has_experts = is_block and config.model.expert_layers[layer]
        alone = alone.replace(moe_layer_freq="1") if has_experts else alone.replace(**_DENSE).without_expert_flags()
        if not is_block:
            alone = alone.replace(**_BLOCKS_ONLY, **{} if parallel.shards_gradients else _FP32_GRADIENTS)
        if (key := (alone, kind, count)) not in self._parts:
            passes = alone.replace(**_FP32_MOMENTS)
            if not _shows_dp_in_a_pass(alone):
                holds_fp8 = fp8_gather_obstacle(alone) is None
                ranks = len(_KINDS) * alone.parallel.copy_ranks * (3 if holds_fp8 else 1)
                passes = passes.replace(**_SHARDED_STATE, fp8_param_gather=holds_fp8, world_size=ranks)
            # The state depends on no size of the batch, so take one that every layout can split.
            # A user's module, though, may insist on the real length.
            length = config.data.seq_length if config.user_code.block else 16 * parallel.tp * parallel.cp
            state = alone.replace(**NO_RECOMPUTATION, micro_batch_size=1, seq_length=length)
            typical, whole = self._run(passes, kind, count), self._run(state, kind, _PASSES)
            once = whole.total
            for _ in range(_PASSES):
                once = once - whole.forward.work - whole.backward.work
            shelved = typical.forward.work.sent_bytes[TO_HOST, ACTIVATIONS]
            self._parts[key] = Part(
                typical.forward,
                typical.backward,
                whole.memory,
                once,
                whole.streamed_bytes + shelved,
                whole.muon_matrices,
            )
        return self._parts[key]

    def _run(self, config: Config, kind: Kind, microbatches: int) -> DryRun:
        if (key := (config, kind, microbatches)) not in self._runs:
            self._runs[key] = dry_run(config, self.gpu, _KINDS.index(kind), microbatches, primed=True)
        return self._runs[key]


def _shows_dp_in_a_pass(config: Config) -> bool:
    parallel = config.parallel
    balances_globally = "global_aux_loss" in config.balancing.types
    return parallel.streams or parallel.strategy in (GRADIENTS, WEIGHTS) or balances_globally


def _attention_of(model: ModelConfig, layer: int) -> dict[str, Any]:
    """For a model of one block, which attends as this one does."""
    return dict(
        window_size=None if model.windows[layer] is None else model.window_size,
        window_attn_skip_freq=None,
        no_rope_freq=None if model.rotary_layers[layer] else "1",
    )


@functools.lru_cache(maxsize=256)
def _with_one_block(extension: Extension, layer: int, num_layers: int) -> Extension:
    """For a model of one block, which takes the place of this one in the whole model."""
    block = extension.block
    assert block
    return extension.replace(block=lambda site: block(dataclasses.replace(site, layer=layer, num_layers=num_layers)))
