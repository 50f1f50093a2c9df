"""Refuse a parallel layout that cannot work, and name the sizes that would."""

from collections.abc import Callable, Iterator

from megafp8.arithmetic import round_up
from megafp8.config.config import Config
from megafp8.config.limits import MAX_STAGES

TP, CP, PP = "--tensor-model-parallel-size", "--context-parallel-size", "--pipeline-model-parallel-size"
EP, ETP = "--expert-model-parallel-size", "--expert-tensor-parallel-size"
FIRST, LAST = "--decoder-first-pipeline-num-layers", "--decoder-last-pipeline-num-layers"


def layout_problems(config: Config) -> Iterator[str]:
    model, parallel = config.model, config.parallel
    length = config.data.seq_length
    heads = model.num_attention_heads
    replica = parallel.tp * parallel.cp * parallel.pp
    if parallel.world_size % replica:
        yield (
            f"One copy of the model takes {replica} ranks ({TP} {parallel.tp} x {CP} {parallel.cp} x {PP} "
            f"{parallel.pp}), but the job has {parallel.world_size}. Launch a multiple of {replica} with torchrun, "
            f"or make the product one of {_sizes(parallel.world_size, lambda n: parallel.world_size % n == 0)}."
        )
    elif (size := config.eval.eval_global_batch_size) and size % (unit := config.batch.micro_batch_size * parallel.dp):
        yield f"--eval-global-batch-size {size} must be a multiple of {unit}: a microbatch on each data-parallel rank."

    def splits_matrices(tp: int) -> bool:
        divides_kv = model.kv_heads % tp == 0 or tp % model.kv_heads == 0
        return heads % tp == 0 and model.ffn_size % tp == 0 and divides_kv and not 0 < model.vocabulary < tp

    def splits_sequence(cp: int) -> bool:
        return heads // parallel.tp % cp == 0 and length % cp == 0

    if not splits_matrices(parallel.tp):
        yield (
            f"{TP} {parallel.tp} cannot split {heads} attention heads, {model.kv_heads} K/V heads and an MLP width "
            f"of {model.ffn_size}. Use one of {_sizes(heads, splits_matrices)}."
        )
    elif not splits_sequence(parallel.cp):
        yield (
            f"{CP} {parallel.cp} must divide --seq-length {length} and the {heads // parallel.tp} attention heads "
            f"of a tensor-parallel rank. Use one of {_sizes(heads, splits_sequence)}."
        )
    elif parallel.splits_tokens and (tokens := config.batch.micro_batch_size * length // parallel.cp) % parallel.tp:
        unit = parallel.tp * parallel.cp
        yield (
            f"--sequence-parallel cannot split a rank's {tokens} tokens {parallel.tp} ways. "
            f"Use --seq-length {round_up(length, unit)}, or drop the flag."
        )
    fp8_moments = "fp8" in (config.optimizer.exp_avg_dtype, config.optimizer.exp_avg_sq_dtype)
    q_weights = heads // parallel.tp * model.head_size * model.hidden_size  # On one rank.
    if fp8_moments and parallel.tp > model.kv_heads and q_weights % 128:
        yield (
            f"FP8 moments would share a scale between Q and the replicated K at {TP} {parallel.tp}, and the replicas "
            f"would drift apart. Use at most {model.kv_heads}, BF16 moments, or a --hidden-size that 128 divides."
        )
    if parallel.pp > 1:
        yield from _pipeline_problems(config)
    if model.num_experts:
        yield from _expert_problems(config, model.num_experts)
    elif parallel.ep > 1:
        yield f"{EP} {parallel.ep} divides experts among ranks, but the model has none. Add --num-experts, or drop it."


def _expert_problems(config: Config, experts: int) -> Iterator[str]:
    parallel, width = config.parallel, config.model.expert_ffn_size
    stage = parallel.tp * parallel.cp * parallel.dp
    etp = f"{ETP} {parallel.etp}" + (f" (as {TP})" if parallel.expert_tensor_parallel_size is None else "")
    if parallel.tp > 1 and not parallel.sequence_parallel:
        yield f"With --num-experts, {TP} {parallel.tp} needs --sequence-parallel, to route each token once. Add it."
    if stage * parallel.pp != parallel.world_size:
        return  # That has been said, and the rest depends on its remedy.
    if parallel.etp < 1 or width % parallel.etp or stage % parallel.etp:
        yield (
            f"{etp} must divide the experts' width of {width} and the {stage} ranks that hold a layer. "
            f"Use one of {_sizes(stage, lambda size: width % size == 0 and stage % size == 0)}."
        )
    elif experts % parallel.ep or stage % (parallel.etp * parallel.ep):
        fitting = _sizes(stage, lambda size: experts % size == 0 and stage % (parallel.etp * size) == 0)
        if experts % parallel.ep:
            yield f"{EP} {parallel.ep} must divide --num-experts {experts}. Use one of {fitting}."
        else:
            sizes = f"{EP} {parallel.ep}" + (f" times {etp}" if parallel.etp > 1 else "")
            yield (
                f"{sizes} must divide the number of ranks that hold a layer, which is {stage}. "
                f"Start a multiple of {parallel.copy_ranks * parallel.pp} ranks, or use one of {fitting}."
            )


def _pipeline_problems(config: Config) -> Iterator[str]:
    parallel, layers = config.parallel, config.model.num_layers
    end_flags = parallel.decoder_first_pipeline_num_layers, parallel.decoder_last_pipeline_num_layers
    ends = [count for count in end_flags if count is not None]
    embedding, loss = parallel.account_for_embedding_in_pipeline_split, parallel.account_for_loss_in_pipeline_split
    if parallel.num_layers_per_virtual_pipeline_stage and parallel.num_virtual_stages_per_pipeline_rank:
        yield "Give --num-layers-per-virtual-pipeline-stage or --num-virtual-stages-per-pipeline-rank, not both."
    elif ends and (embedding or loss):
        yield "Give the first and last ranks' layer counts or the --account-for-*-in-pipeline-split flags, not both."
    elif sum(ends) > layers or (len(ends) == parallel.pp and sum(ends) != layers):
        yield (
            f"{FIRST} and {LAST} place {sum(ends)} layers on "
            f"{len(ends)} of {parallel.pp} ranks, but --num-layers is {layers}. Make the ranks' counts add up to that."
        )
    elif (stages := parallel.pp * parallel.virtual_stages(layers)) > MAX_STAGES:
        yield f"The pipeline has {stages:,} stages, over the limit of {MAX_STAGES:,}. Use fewer virtual stages."
    else:
        counts = [len(stage) for stage in parallel.stage_layers(layers)]
        # An end stage may hold only the embedding or the loss, if the flags ask for that.
        first_may_be_bare = embedding or parallel.decoder_first_pipeline_num_layers == 0
        last_may_be_bare = loss or parallel.decoder_last_pipeline_num_layers == 0
        start = 1 if first_may_be_bare else 0
        stop = len(counts) - 1 if last_may_be_bare else len(counts)
        if sum(counts) != layers or 0 in counts[start:stop]:
            yield _empty_stages(config)


def _empty_stages(config: Config) -> str:
    """Blames the flag that starves a rank, which is not always the number of layers."""
    parallel, layers = config.parallel, config.model.num_layers
    virtual = parallel.virtual_stages(layers)
    ends = {FIRST: parallel.decoder_first_pipeline_num_layers, LAST: parallel.decoder_last_pipeline_num_layers}
    given = {name: count for name, count in ends.items() if count is not None}
    if given and layers >= parallel.pp * virtual:
        fewer = ", or use fewer virtual stages" if virtual > 1 else ""
        for name, count in given.items():
            if count < virtual and virtual > 1:
                return (
                    f"{name} {count} leaves some of that rank's {virtual} stages empty. "
                    f"Give the rank at least {virtual} layers{fewer}."
                )
        placed = " and ".join(f"{name} {count}" for name, count in given.items())
        others = (parallel.pp - len(given)) * virtual
        return (
            f"With {placed}, the other ranks have {layers - sum(given.values())} layers, which leaves some of their "
            f"{others} stages empty. Place at most {layers - others} of the {layers} that way{fewer}."
        )
    fitting = max(1, min(parallel.pp - 1, layers // virtual))
    return (
        f"--num-layers {layers} leaves some of the {parallel.pp * virtual} stages empty ({PP} {parallel.pp}, with "
        f"{virtual} on each rank). Use at most {layers} stages in all, such as {PP} {fitting}."
    )


def _sizes(largest: int, works: Callable[[int], bool]) -> str:
    return ", ".join(str(size) for size in range(1, largest + 1) if works(size))
