"""How the model and the batch are laid out over ranks."""

import itertools
from dataclasses import dataclass

from megafp8.arithmetic import ceil_div
from megafp8.config import limits
from megafp8.config.flags import flag


@dataclass(frozen=True)
class ParallelConfig:
    """Parallelism."""

    tensor_model_parallel_size: int = flag(1, "Ranks that share each matrix.", at_least=1, at_most=limits.MAX_RANKS)
    sequence_parallel: bool = flag(False, "Split the tokens over those ranks between the matrices.")
    tp_comm_overlap: bool = flag(False, "Hide sequence parallelism's traffic behind the products, in chunks.")
    context_parallel_size: int = flag(1, "Ranks that share each sequence.", at_least=1, at_most=limits.MAX_RANKS)
    pipeline_model_parallel_size: int = flag(1, "Ranks that share the layers.", at_least=1, at_most=limits.MAX_STAGES)
    num_virtual_stages_per_pipeline_rank: int | None = flag(
        None, "Interleave N stages on each rank.", at_least=1, at_most=limits.MAX_STAGES
    )
    num_layers_per_virtual_pipeline_stage: int | None = flag(None, "Interleave stages of N layers.", at_least=1)
    decoder_first_pipeline_num_layers: int | None = flag(None, "Layers on the first pipeline rank.", at_least=0)
    decoder_last_pipeline_num_layers: int | None = flag(None, "Layers on the last pipeline rank.", at_least=0)
    account_for_embedding_in_pipeline_split: bool = flag(False, "Count the embedding as a layer in the split.")
    account_for_loss_in_pipeline_split: bool = flag(False, "Count the loss as a layer in the split.")
    use_distributed_optimizer: bool = flag(False, "Shard the optimizer's state over data-parallel ranks.")
    grad_reduce_in_bf16: bool = flag(False, "Keep and send the blocks' gradients in BF16.")
    grad_reduce_method: str = flag(
        "all-to-all",
        "For BF16 gradients: all-to-all sums in FP32; reduce-scatter rounds at every hop.",
        choices=["all-to-all", "reduce-scatter"],
    )
    ddp_bucket_size: int = flag(40_000_000, "Parameters in a gradient bucket.", at_least=1)
    make_vocab_size_divisible_by: int = flag(
        128, "Pad each rank's embedding rows to a multiple of N.", at_least=1, at_most=limits.MAX_VOCABULARY
    )
    distributed_backend: str | None = flag(
        None, "Collective library; NCCL on GPUs and gloo on the CPU if unset.", choices=["nccl", "gloo"]
    )
    distributed_timeout_minutes: float = flag(
        10.0, "Give up on a collective after this long.", at_least=0.001, at_most=limits.MAX_TIMEOUT_MINUTES
    )
    world_size: int = 1  # Set by the launcher.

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
    def splits_tokens(self) -> bool:
        return self.sequence_parallel and self.tp > 1

    @property
    def overlaps_tp(self) -> bool:
        return self.tp_comm_overlap and self.splits_tokens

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
