"""How the model and the batch are laid out over ranks."""

import itertools
import math
from dataclasses import dataclass

from megafp8.arithmetic import ceil_div
from megafp8.config import limits
from megafp8.config.flags import flag

# What each strategy shards over the data-parallel ranks, from nothing to the state, the gradients and the weights.
STRATEGIES = NOTHING, STATE, GRADIENTS, WEIGHTS = "no_shard", "optim", "optim_grads", "optim_grads_params"
OFFLOADABLE = "optimizer", "activations", "gradients", "weights"


@dataclass(frozen=True)
class ParallelConfig:
    """Parallelism."""

    tensor_model_parallel_size: int = flag(
        1, "Tensor parallelism (TP): ranks that split each matrix.", at_least=1, at_most=limits.MAX_RANKS
    )
    sequence_parallel: bool = flag(
        False, "Also split the tokens over the TP ranks, in norms, dropout and the residual stream."
    )
    tp_comm_overlap: bool = flag(False, "Overlap sequence parallelism's communication with the GEMMs, in chunks.")
    context_parallel_size: int = flag(
        1, "Context parallelism (CP): ranks that split each sequence.", at_least=1, at_most=limits.MAX_RANKS
    )
    expert_model_parallel_size: int = flag(
        1,
        "Expert parallelism (EP): ranks that divide the experts. It reuses the other axes' ranks.",
        at_least=1,
        at_most=limits.MAX_RANKS,
    )
    # It has no bounds here, since a dense model takes any value.
    expert_tensor_parallel_size: int | None = flag(
        None, "Ranks that split each expert's matrices (ETP); TP's size if unset."
    )
    pipeline_model_parallel_size: int = flag(
        1, "Pipeline parallelism (PP): ranks that divide the layers.", at_least=1, at_most=limits.MAX_STAGES
    )
    num_virtual_stages_per_pipeline_rank: int | None = flag(
        None, "Use the interleaved schedule, with N virtual stages on each rank.", at_least=1, at_most=limits.MAX_STAGES
    )
    num_layers_per_virtual_pipeline_stage: int | None = flag(
        None, "Use the interleaved schedule, with N layers in each virtual stage.", at_least=1
    )
    decoder_first_pipeline_num_layers: int | None = flag(None, "Layers on the first pipeline rank.", at_least=0)
    decoder_last_pipeline_num_layers: int | None = flag(None, "Layers on the last pipeline rank.", at_least=0)
    account_for_embedding_in_pipeline_split: bool = flag(False, "Count the embedding as a layer in the pipeline split.")
    account_for_loss_in_pipeline_split: bool = flag(False, "Count the loss as a layer in the pipeline split.")
    use_distributed_optimizer: bool = flag(False, "Shard the optimizer's state over the data-parallel ranks (ZeRO-1).")
    use_megatron_fsdp: bool = flag(
        False, "Shard the optimizer's state, the gradients and the weights (FSDP, or ZeRO-3)."
    )
    use_torch_fsdp2: bool = flag(False, "The same as --use-megatron-fsdp.")
    torch_fsdp2_no_reshard_after_forward: bool = flag(
        False, "With --use-torch-fsdp2, keep the weights unsharded (ZeRO-2)."
    )
    # Megatron's scripts have always been free to give any value to this flag and the next.
    data_parallel_sharding_strategy: str | None = flag(
        None, f"What to shard, whatever the FSDP flags say: {', '.join(STRATEGIES)}.", may_be_empty=True
    )
    num_distributed_optimizer_instances: int = flag(
        1, "Shard within each of N groups of neighbouring ranks, and replicate across them (HSDP)."
    )
    offload: tuple[str, ...] = flag((), "What to offload to CPU memory.", choices=OFFLOADABLE)
    optimizer_cpu_offload: bool = flag(False, "The same as --offload optimizer.")
    optimizer_offload_fraction: float = flag(
        1.0, "0 turns --optimizer-cpu-offload off. Any other fraction offloads all of the state."
    )
    fine_grained_activation_offloading: bool = flag(False, "The same as --offload activations.")
    cpu_offloading_num_layers: int = flag(0, "Offload the activations of the first N layers only.")
    grad_reduce_in_bf16: bool = flag(False, "Keep and reduce the layers' gradients in BF16.")
    grad_reduce_method: str = flag(
        "all-to-all",
        "For BF16 gradients: all-to-all sums in FP32; reduce-scatter rounds at every hop.",
        choices=["all-to-all", "reduce-scatter"],
    )
    ddp_bucket_size: int = flag(
        40_000_000, "Parameters in a gradient bucket, which never spans two layers.", at_least=1
    )
    make_vocab_size_divisible_by: int = flag(
        128, "Pad each rank's embedding rows to a multiple of N.", at_least=1, at_most=limits.MAX_VOCABULARY
    )
    distributed_backend: str | None = flag(
        None, "Collective library; NCCL on GPUs and gloo on the CPU if unset.", choices=["nccl", "gloo"]
    )
    use_mpi: bool = flag(False, "Take the ranks from Open MPI's mpirun. They meet at MASTER_ADDR and MASTER_PORT.")
    distributed_timeout_minutes: float = flag(
        10.0, "Give up on a collective after this long.", at_least=0.001, at_most=limits.MAX_TIMEOUT_MINUTES
    )
    world_size: int = 1  # Set by the launcher.
    has_experts: bool = False  # `Config` sets it from the model.

    @property
    def tp(self) -> int:
        return self.tensor_model_parallel_size

    @property
    def cp(self) -> int:
        return self.context_parallel_size

    @property
    def pp(self) -> int:
        return self.pipeline_model_parallel_size

    @property
    def dp(self) -> int:
        return self.world_size // (self.tp * self.cp * self.pp)

    @property
    def ep(self) -> int:
        return self.expert_model_parallel_size

    @property
    def etp(self) -> int:
        return self.tp if self.expert_tensor_parallel_size is None else self.expert_tensor_parallel_size

    @property
    def edp(self) -> int:
        """The copies of each expert. Like `ep` and `etp`, it means nothing for a dense model."""
        return self.world_size // (self.etp * self.ep * self.pp)

    @property
    def copy_ranks(self) -> int:
        """The fewest ranks that can hold a layer."""
        return math.lcm(self.tp * self.cp, max(1, self.ep * self.etp) if self.has_experts else 1)

    @property
    def splits_tokens(self) -> bool:
        return self.sequence_parallel and self.tp > 1

    @property
    def overlaps_tp(self) -> bool:
        return self.tp_comm_overlap and self.splits_tokens

    @property
    def strategy(self) -> str:
        """What the flags ask to shard, whether or not there are ranks to shard it over."""
        asked = NOTHING
        if self.data_parallel_sharding_strategy in STRATEGIES:
            asked = self.data_parallel_sharding_strategy
        elif self.use_torch_fsdp2 and self.torch_fsdp2_no_reshard_after_forward:
            asked = GRADIENTS
        elif self.use_megatron_fsdp or self.use_torch_fsdp2:
            asked = WEIGHTS
        return STATE if asked == NOTHING and self.use_distributed_optimizer else asked

    @property
    def divides_into_instances(self) -> bool:
        count = self.num_distributed_optimizer_instances
        return count > 0 and self.dp * self.cp % count == 0

    @property
    def shard_ranks(self) -> int:
        """The ranks that share one copy of the optimizer's state."""
        if self.strategy == NOTHING:
            return 1
        return self.dp * self.cp // (self.num_distributed_optimizer_instances if self.divides_into_instances else 1)

    @property
    def expert_shard_ranks(self) -> int:
        """The ranks that share one copy of an expert's state. Where they can, they lie within one instance."""
        if self.strategy == NOTHING or not self.has_experts:
            return 1
        instances = self.num_distributed_optimizer_instances if self.divides_into_instances else 1
        return self.edp // math.gcd(self.edp, instances)

    @property
    def shards_state(self) -> bool:
        """Like the properties below, it is true if it holds for the experts or for the rest."""
        return max(self.shard_ranks, self.expert_shard_ranks) > 1

    @property
    def has_copies(self) -> bool:
        return self.dp * self.cp > 1 or (self.has_experts and self.edp > 1)

    @property
    def shards_gradients(self) -> bool:
        return self.shards_state and self.strategy in (GRADIENTS, WEIGHTS)

    @property
    def shards_weights(self) -> bool:
        """A host keeps only the weights that its rank has state for."""
        return self.shards_state and (self.strategy == WEIGHTS or "weights" in self.offloaded)

    @property
    def streams_weights(self) -> bool:
        """Whether the large weights are fetched for each use."""
        return self.shards_weights or "weights" in self.offloaded

    @property
    def streams(self) -> bool:
        """Whether the passes fetch or send away anything but what their layers exchange."""
        return self.shards_gradients or bool(self.offloaded - {"optimizer"})

    @property
    def offloaded(self) -> frozenset[str]:
        parts = set(self.offload)
        if self.optimizer_cpu_offload and self.optimizer_offload_fraction:
            parts.add("optimizer")
        if self.fine_grained_activation_offloading or self.cpu_offloading_num_layers > 0:
            parts.add("activations")
        return frozenset(parts)

    def offloaded_layers(self, num_layers: int) -> range:
        """The blocks whose saved activations go to the host."""
        if self.cpu_offloading_num_layers > 0:
            return range(self.cpu_offloading_num_layers)
        return range(num_layers if "activations" in self.offloaded else 0)

    def virtual_stages(self, num_layers: int) -> int:
        """Stages on each pipeline rank."""
        if self.pp == 1:
            return 1
        if self.num_layers_per_virtual_pipeline_stage:
            slots = num_layers + self.account_for_embedding_in_pipeline_split + self.account_for_loss_in_pipeline_split
            return ceil_div(slots, self.pp * self.num_layers_per_virtual_pipeline_stage)
        return self.num_virtual_stages_per_pipeline_rank or 1

    def stage_layers(self, num_layers: int) -> list[range]:
        """The layers of each stage, in order. Stage `s` runs on pipeline rank `s % pp`."""
        virtual = self.virtual_stages(num_layers)
        first, last = self.decoder_first_pipeline_num_layers, self.decoder_last_pipeline_num_layers
        if self.pp == 1:
            counts = [num_layers]
        elif first is None and last is None:
            embedding, loss = self.account_for_embedding_in_pipeline_split, self.account_for_loss_in_pipeline_split
            counts = _share(num_layers + embedding + loss, self.pp * virtual)
            counts[0] -= embedding
            counts[-1] -= loss
        else:
            head, tail = ([] if first is None else [first]), ([] if last is None else [last])
            middle = _share(num_layers - sum(head + tail), self.pp - len(head + tail))
            per_rank = [_share(count, virtual) for count in head + middle + tail]
            counts = [per_rank[rank][chunk] for chunk in range(virtual) for rank in range(self.pp)]
        return [range(start, end) for start, end in itertools.pairwise([0, *itertools.accumulate(counts)])]


def _share(total: int, parts: int) -> list[int]:
    """Split evenly. Earlier parts take the remainder, since the last stage also computes the loss."""
    return [total // parts + (part < total % parts) for part in range(parts)]
