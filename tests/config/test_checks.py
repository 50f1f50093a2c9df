"""Flags that cannot work together are refused before anything is built, with the fix."""

import itertools

import pytest

from megafp8.config.checks import checked
from megafp8.errors import UserError
from tests.runs import GPT, config

TP, CP, PP = "--tensor-model-parallel-size", "--context-parallel-size", "--pipeline-model-parallel-size"
FIRST, LAST = "--decoder-first-pipeline-num-layers", "--decoder-last-pipeline-num-layers"
VIRTUAL, PER_STAGE = "--num-virtual-stages-per-pipeline-rank", "--num-layers-per-virtual-pipeline-stage"
EMBEDDING, LOSS = "--account-for-embedding-in-pipeline-split", "--account-for-loss-in-pipeline-split"


def check(*flags, ranks=1):
    return checked(config(GPT, *flags).replace(world_size=ranks))


def layers(*flags, ranks):
    final = check(*flags, ranks=ranks)
    return final.parallel.stage_layers(final.model.num_layers)


@pytest.mark.parametrize(
    ("flags", "message", "fix"),
    [
        ("--hidden-size 30", "not a multiple of --num-attention-heads", "--kv-channels 8"),
        ("--group-query-attention --num-query-groups 3", "must divide", "--num-query-groups 2"),
        ("--swiglu --squared-relu", "not both", None),
        ("--position-embedding-type rope --rotary-percent 0.4", "is 3. Make that even", "--rotary-percent 0.5"),
        ("--position-embedding-type rope --rotary-percent 2", "no more than the head", "--rotary-percent 1"),
        ("--use-rope-scaling --rope-scaling-low-freq-factor 5", "at least", "--rope-scaling-high-freq-factor 5"),
        ("--max-position-embeddings 15", "exceeds --max-position-embeddings 15", "--seq-length 15"),
        ("--no-position-embedding", "needs --position-embedding-type", "--use-rotary-position-embeddings"),
        ("--window-size 8", "must be LEFT,0", "--window-size 8,0"),
        ("--window-size 8,8", "must be LEFT,0", "--window-size=-1,0"),
        ("--window-size=-8,0", "or -1 for none", "--window-size 8,0"),
        ("--step-batch-size-schedule 0:2 8:4", "both 2 and 4 at sample 0", "--step-batch-size-schedule 0:2 16:4"),
        ("--window-size a,0", "must be LEFT,0", "--window-size (8,0)"),
        ("--bf16 --fp16", "not both", None),
        ("--exp-avg-dtype fp8", "--exp-avg-dtype needs --use-precision", "--use-precision-aware-optimizer"),
        ("--use-precision-aware-optimizer --main-grads-dtype bf16", "need --bf16", "--bf16"),
        ("--use-precision-aware-optimizer --main-grads-dtype bf16 --fp16", "--bf16. Give it in place of --fp16", None),
        ("--fp8-hybrid --first-last-layers-bf16 --num-layers 1", "2 layers of 1", "--num-layers-at-end-in-bf16 0"),
        ("--train-samples 8", "--train-iters counts steps but --train-samples", None),
        ("--lr-warmup-samples 8", "--lr-warmup-samples counts samples", "--lr-warmup-samples 0"),
        ("--lr-warmup-iters 1 --lr-warmup-fraction 0.1", "not both", "--lr-warmup-iters 0"),
        ("--min-lr 1", "may not exceed --lr", "--lr 1"),
        ("--lr-warmup-init 1", "may not exceed --lr", "--lr 1"),
        ("--min-lr 1e-3 --decoupled-lr 1e-4", "exceeds --decoupled-lr", "--decoupled-min-lr 0"),
        ("--lr-decay-style WSD", "length of its tail", "--lr-wsd-decay-iters 1"),
        ("--start-weight-decay 0 --end-weight-decay 1", "ramp needs all", "--weight-decay-incr-style linear"),
        ("--weight-decay-incr-style cosine --end-weight-decay 1", "ramp needs all", "--start-weight-decay 0"),
        ("--override-opt-param-scheduler --use-checkpoint-opt-param-scheduler", "not both", None),
        ("--finetune", "need a checkpoint", "--load folder"),
        ("--ckpt-step 0", "need a checkpoint", "--pretrained-checkpoint folder"),
        ("--spike-action rollback", "needs checkpoints", "--save folder"),
        ("--spike-action rollback --save folder --no-save-optim", "Adam's moments", "--spike-action skip"),
        ("--profile --profile-step-end 10", "must exceed --profile-step-start 10", "--profile-step-start 9"),
        ("--profile --profile-ranks 1 2", "has 1, but the job's ranks end at 0", "--profile-ranks 0 1"),
        ("--global-batch-size 5", "Use 4 or 6", "--global-batch-size 6"),
        ("--eval-global-batch-size 3", "multiple of 2", "--eval-global-batch-size 2"),
    ],
)
def test_a_clash_is_refused_and_its_fix_works(flags, message, fix):
    with pytest.raises(UserError, match=message):
        check(flags)
    if fix:
        check(flags, fix)


def test_missing_flags_are_named_together():
    with pytest.raises(UserError, match=r"required: --hidden-size, .*--micro-batch-size, --train-iters or .*, --lr"):
        checked(config("--num-layers 2"))
    shape = "--num-layers 1 --hidden-size 16 --num-attention-heads 2 --seq-length 8 --micro-batch-size 1 --skip-train"
    assert checked(config(shape)).model.max_position_embeddings == 8
    with pytest.raises(UserError, match="Give --ffn-hidden-size"):
        checked(config(shape, "--swiglu"))


def test_one_message_lists_every_problem():
    with pytest.raises(UserError, match=r"problems:\n  - --hidden-size.*\n  - Give --bf16.*\n  - One copy"):
        check("--hidden-size 30 --bf16 --fp16", TP, 2)


@pytest.mark.parametrize(
    ("flags", "ranks", "message", "fix"),
    [
        (f"{TP} 4", 6, "takes 4 ranks .* one of 1, 2, 3, 6", f"{TP} 2 --global-batch-size 6"),
        (f"{TP} 3", 3, "cannot split 4 attention heads.* one of 1, 2, 4", f"{TP} 1 --global-batch-size 6"),
        (f"{TP} 4 --ffn-hidden-size 6", 4, "Use one of 1, 2.$", f"{TP} 2"),
        (f"{TP} 2 --num-attention-heads 6 --kv-channels 4 --num-key-value-heads 3", 2, "one of 1, 3, 6", f"{TP} 1"),
        (f"{TP} 2 {CP} 4", 8, "the 2 attention heads .* one of 1, 2.$", f"{CP} 2"),
        (f"{CP} 4 --seq-length 18", 4, "must divide --seq-length 18", f"{CP} 2"),
        (f"{TP} 4 --sequence-parallel --seq-length 15", 4, "Use --seq-length 16", "--seq-length 16"),
        (
            f"{TP} 4 --num-key-value-heads 2 --hidden-size 24 --use-precision-aware-optimizer --exp-avg-dtype fp8",
            4,
            "replicas would drift",
            "--hidden-size 128",
        ),
        (f"{TP} 2 --num-experts 4", 2, f"--num-experts, {TP} 2 needs --sequence-parallel", "--sequence-parallel"),
        (
            f"{TP} 2 --group-query-attention --optimizer muon --muon-tp-mode blockwise",
            2,
            f"--muon-tp-mode blockwise .* {TP} 2, and --num-query-groups is 1",
            "--num-query-groups 2",
        ),
        (f"{PP} 2 {VIRTUAL} 1 {PER_STAGE} 1", 2, "not both", None),
        (f"{PP} 2 {FIRST} 1 {LOSS}", 2, "not both", None),
        (f"{PP} 2 {FIRST} 3", 2, "place 3 layers", "--num-layers 4"),
        (f"{PP} 2 {FIRST} 1 {LAST} 2 --num-layers 4", 2, "place 3 layers on 2 of 2", "--num-layers 3"),
        (f"{PP} 4", 4, f"stages empty .* such as {PP} 2", f"{PP} 2"),
        (f"{PP} 2 {VIRTUAL} 2", 2, "at most 2 stages", "--num-layers 4"),
        (f"{PP} 2 {VIRTUAL} 2 {LAST} 0 --num-layers 10", 2, f"^{LAST} 0 leaves .* at least 2 layers", f"{LAST} 2"),
        (f"{PP} 2 {VIRTUAL} 3 {FIRST} 2 --num-layers 10", 2, f"^{FIRST} 2 leaves .* at least 3 layers", f"{FIRST} 3"),
        (f"{PP} 4 {FIRST} 8 --num-layers 10", 4, f"^With {FIRST} 8, .* at most 7 of the 10", f"{FIRST} 7"),
    ],
)
def test_a_bad_layout_names_sizes_that_work(flags, ranks, message, fix):
    with pytest.raises(UserError, match=message):
        check(flags, ranks=ranks)
    if fix:
        check(flags, fix, ranks=ranks)


def test_tensor_parallelism_needs_a_row_of_the_vocabulary_on_each_rank():
    with pytest.raises(UserError, match=r"Use one of 1, 2.$"):
        checked(config(GPT, TP, 4).replace(world_size=4, vocabulary=3))


@pytest.mark.parametrize(
    ("flags", "ranks", "counts"),
    [
        ("--num-layers 5", 2, [3, 2]),
        (f"--num-layers 10 {VIRTUAL} 2", 2, [3, 3, 2, 2]),
        (f"--num-layers 8 {PER_STAGE} 2", 2, [2, 2, 2, 2]),
        (f"--num-layers 6 {EMBEDDING} {LOSS}", 4, [1, 2, 2, 1]),
        (f"--num-layers 7 {FIRST} 1 {LAST} 0", 4, [1, 3, 3, 0]),
    ],
)
def test_layers_are_placed_as_asked(flags, ranks, counts):
    assert [len(stage) for stage in layers(flags, PP, ranks, ranks=ranks)] == counts


def test_any_accepted_split_holds_every_layer_once():
    base, accepted = config(GPT), 0
    virtual = [{}, {"num_virtual_stages_per_pipeline_rank": 2}, {"num_layers_per_virtual_pipeline_stage": 2}]
    ends = [{}, {"account_for_embedding_in_pipeline_split": True}, {"account_for_loss_in_pipeline_split": True}]
    for first, last in ((0, None), (None, 3), (1, 2)):
        ends.append({"decoder_first_pipeline_num_layers": first, "decoder_last_pipeline_num_layers": last})
    for count, pp, chunks, placement in itertools.product(range(1, 11), (2, 3), virtual, ends):
        flags = base.replace(num_layers=count, pipeline_model_parallel_size=pp, world_size=pp, **chunks, **placement)
        try:
            stages = checked(flags).parallel.stage_layers(count)
        except UserError:
            continue
        accepted += 1
        assert list(itertools.chain(*stages)) == list(range(count)) and len(stages) % pp == 0
    assert accepted > 200
