"""`--fp8-audit-interval`: its figures are those of whole gradients in any layout, and it changes no bit of training."""

import pytest
import torch

from megafp8.engine.audit import Findings, StepAudit
from megafp8.formats.detect import open_checkpoint
from megafp8.model.outline import linear_layers
from megafp8.model.sketch import Sketches
from megafp8.training.logs.fp8_audit import Fp8AuditLog
from tests import engines
from tests.extension.zoo import RANDOM
from tests.planner.plans import NARROW, SMALL, planned
from tests.ranks import run_ranks
from tests.runs import EVERYTHING, GPT, LLAMA, assert_identical, layout, relative_error, rows, stored_state, train
from tests.sft.test_training import flags as sft_flags
from tests.strict import strict_transfers

FP8 = "--bf16 --fp8-format hybrid"
DELAYED = "--fp8-amax-history-len 3 --fp8-amax-compute-algo max"
DROPOUT = "--hidden-dropout 0.1 --attention-dropout 0.1"
AUDIT = "--fp8-audit-interval"
FSDP = "--use-megatron-fsdp"
ALIGNED = """--hidden-size 256 --num-query-groups 4 --ffn-hidden-size 256 --num-layers 1 --init-method-std 0.02
    --seq-length 256 --micro-batch-size 1 --global-batch-size 1"""


def audited(*flags, steps_before=0):
    run = engines.build(*flags)
    for _ in range(steps_before):
        engines.step(run)
    with strict_transfers(), StepAudit(run.engine).taken() as findings:
        engines.step(run, apply=False)
    return findings


def by_two_runs(fp8, *flags):
    """The same figures from whole gradients, of two runs whose step is one microbatch."""
    runs = [engines.build(*flags, more) for more in (fp8, "")]
    outcomes = [run.engine.compute_gradients(engines.next_batch(run)[:1], 1) for run in runs]
    ours, theirs = map(engines.gradients, runs, outcomes)
    trained = {
        name: [each for each in weights if each in ours] for name, weights in linear_layers(runs[0].config).items()
    }
    errors = {
        name: relative_error(ours, {each: theirs[each] for each in weights})
        for name, weights in trained.items()
        if weights
    }
    return Findings(outcomes[0].loss, outcomes[1].loss, errors)


@pytest.mark.parametrize(
    ("flags", "fp8", "tolerance"),
    [
        (f"{LLAMA} --bf16 {DROPOUT}", "--fp8-format hybrid", 1e-6),
        (f"{GPT} --bf16 --eod-mask-loss", "--fp8-format e4m3 --fp8-recipe blockwise --bf16-layers 0.down", 1e-6),
        (f"{LLAMA} --bf16 --freeze 0.k.weight 1.down", "--fp8-format hybrid --fp8-weight-cache", 1e-6),
        (f"{LLAMA} --bf16 {EVERYTHING}", "--fp8-format hybrid", 1e-6),
        (f"{LLAMA} --bf16 --fp32-residual-connection --z-loss-coeff 0.01", "--fp8-format hybrid", 1e-6),
        (f"{LLAMA} --bf16 {RANDOM}", "--fp8-format hybrid", 1e-6),
        # These are folded. Their gradients have few tokens, and so a low rank, which is a sketch's worst case.
        (f"{LLAMA} --bf16 --hidden-size 320 --ffn-hidden-size 600 --init-method-std 0.02", "--fp8-format hybrid", 0.04),
    ],
    ids=["dropout", "blockwise", "frozen", "offloaded", "z-loss", "extension", "wide"],
)
def test_the_figures_are_those_of_two_runs(flags, fp8, tolerance, corpus):
    found, expected = audited(flags, corpus, fp8), by_two_runs(fp8, flags, corpus)
    assert (found.fp8_loss, found.bf16_loss) == pytest.approx((expected.fp8_loss, expected.bf16_loss), rel=1e-12)
    assert found.errors == pytest.approx(expected.errors, rel=tolerance) and min(found.errors.values()) > 0.01


def audited_in_turn(flags, layouts):
    return [audited(*flags, each, steps_before=int(DELAYED in flags)) for each in layouts]


@pytest.mark.slow
@pytest.mark.parametrize(
    ("flags", "layouts", "tolerance"),
    [
        # These layouts split no operand, so every cast is the same.
        (
            (DELAYED, "--bf16 --num-layers 4 --ffn-hidden-size 400"),
            [layout(sharded=True), FSDP, f"{FSDP} {EVERYTHING}", layout(pp=2), layout(pp=2, virtual=2)],
            1e-9,
        ),
        # These split operands between blocks of scales. Around the casts it is FP32, so that few values round apart.
        (
            (ALIGNED, "--fp8-recipe blockwise"),
            [layout(cp=2), layout(tp=2), f"{layout(tp=2, sp=True)} --tp-comm-overlap"],
            0.01,
        ),
        # Here each shard has a scale of its own, so the roundings are others of the same size.
        ((ALIGNED,), [layout(cp=2), f"{layout(tp=2, sp=True)} --tp-comm-overlap"], 0.1),
    ],
    ids=["whole-operands", "whole-blocks", "own-scales"],
)
def test_the_figures_do_not_depend_on_the_layout(flags, layouts, tolerance, corpus):
    flags = LLAMA, corpus, "--fp8-format hybrid --lr 0 --hidden-dropout 0.1", *flags
    (alone,) = audited_in_turn(flags, [""])
    first, second = run_ranks(2, audited_in_turn, flags, layouts)
    assert first == second
    for each, found in zip(layouts, first, strict=True):
        assert found.bf16_loss == pytest.approx(alone.bf16_loss, rel=1e-6), each
        assert found.fp8_loss == pytest.approx(alone.fp8_loss, rel=tolerance / 100), each
        assert found.errors == pytest.approx(alone.errors, rel=tolerance), each


def both_ways_in_turn(flags, layouts):
    fp8 = "--fp8-format hybrid"
    return [(audited(*flags, each, fp8), by_two_runs(fp8, *flags, each)) for each in layouts]


@pytest.mark.slow
def test_sharded_figures_are_those_of_two_runs_in_the_same_layout(corpus):
    flags = LLAMA, corpus, "--bf16 --num-query-groups 1", DROPOUT
    layouts = [layout(tp=2), layout(cp=2, sharded=True), f"{layout(tp=2, sp=True)} --tp-comm-overlap"]
    for found, expected in run_ranks(2, both_ways_in_turn, flags, layouts)[0]:
        assert (found.fp8_loss, found.bf16_loss) == pytest.approx((expected.fp8_loss, expected.bf16_loss), rel=1e-12)
        assert found.errors == pytest.approx(expected.errors, rel=1e-5)


def sketched_gradients(*flags):

    run = engines.build(*flags)
    sketches = Sketches(run.engine.model.linears, torch.device("cpu"))
    with sketches.taken():
        engines.step(run, apply=False)
    return torch.cat([sketch.flatten() for sketch in sketches.by_name.values()])


@pytest.mark.slow
def test_the_shards_sketches_add_up_to_that_of_the_whole(corpus):
    flags = LLAMA, corpus, "--ffn-hidden-size 400 --num-query-groups 1"
    assert (
        relative_error(sum(run_ranks(2, sketched_gradients, *flags, layout(tp=2))), sketched_gradients(*flags)) < 1e-5
    )


def end_of(folder):
    checkpoint = open_checkpoint(str(folder))
    sites = [f"layers.{layer}.{site}" for layer in (0, 1) for site in ("qkv.input", "down.gradient")]
    histories = {site: past for site in sites if (past := checkpoint.amax_history(site)) is not None}
    return stored_state(folder) | histories


@pytest.mark.parametrize(
    ("ranks", "flags"),
    [
        (1, f"{DELAYED} --fp8-weight-cache {NARROW}"),
        (1, f"--fp8-recipe blockwise {RANDOM} {EVERYTHING}"),
        pytest.param(2, f"{DELAYED} {FSDP} --optimizer muon", marks=pytest.mark.slow),
        pytest.param(4, f"{DELAYED} {layout(tp=2, pp=2, sp=True)} --tp-comm-overlap", marks=pytest.mark.slow),
    ],
    ids=["delayed", "extension", "sharded", "tp-pp"],
)
def test_it_changes_no_bit_of_training(ranks, flags, corpus, tmp_path):
    def run(name, *more):
        outputs = "--save", tmp_path / name, "--metrics-file", tmp_path / f"{name}.jsonl"
        train(LLAMA, corpus, FP8, DROPOUT, flags, *outputs, *more, ranks=ranks)
        return [(row["lm_loss"], row["grad_norm"]) for row in rows(tmp_path / f"{name}.jsonl")]

    assert run("audited", AUDIT, 1, "--layer-stats-interval 2") == run("plain")
    assert_identical(end_of(tmp_path / "audited"), end_of(tmp_path / "plain"))
    assert len(rows(tmp_path / "audited.jsonl", "fp8_audit")) == 4 and not rows(tmp_path / "plain.jsonl", "fp8_audit")


def test_a_resumed_run_writes_the_same_rows(corpus, tmp_path):
    flags = LLAMA, corpus, FP8, DELAYED, DROPOUT, AUDIT, 2
    train(*flags, "--save", tmp_path / "whole", "--metrics-file", tmp_path / "whole.jsonl")
    for more in "--exit-interval 3", "":
        train(
            *flags,
            more,
            "--save",
            tmp_path / "cut",
            "--load",
            tmp_path / "cut",
            "--metrics-file",
            tmp_path / "cut.jsonl",
        )
    found = rows(tmp_path / "whole.jsonl", "fp8_audit")
    assert found == rows(tmp_path / "cut.jsonl", "fp8_audit") and [row["iteration"] for row in found] == [2, 4]
    assert list(found[0]["errors"])[:4] == [f"layers.0.{name}" for name in ("qkv", "attention_out", "mlp_in", "down")]
    assert 0 < abs(found[0]["loss_gap"]) < 0.05 and not rows(tmp_path / "whole.jsonl", "warning")
    whole, cut = (open_checkpoint(str(tmp_path / name)).progress.extras["fp8_audit"] for name in ("whole", "cut"))
    assert whole == cut == {name: min(row["errors"][name] for row in found) for name in found[0]["errors"]}


def test_in_fine_tuning_the_loss_is_that_of_the_answers(tmp_path):
    flags = *sft_flags(tmp_path), "--bf16 --train-iters 1"
    found, expected = audited(*flags, "--fp8-format hybrid"), by_two_runs("--fp8-format hybrid", *flags)
    assert (found.fp8_loss, found.bf16_loss) == pytest.approx((expected.fp8_loss, expected.bf16_loss), rel=1e-12)
    assert found.errors == pytest.approx(expected.errors, rel=1e-6)


def test_a_step_that_overflows_has_no_figures_and_no_warning(corpus, tmp_path):
    train(GPT, corpus, "--fp16 --fp8-format hybrid --train-iters 1", AUDIT, 1, "--metrics-file", tmp_path / "metrics")
    (row,) = rows(tmp_path / "metrics", "fp8_audit")
    assert set(row["errors"].values()) == {None} and not rows(tmp_path / "metrics", "warning")


def test_it_warns_once_when_the_error_grows(corpus, tmp_path):
    """The run resumes with so much headroom that its activations underflow."""
    flags = LLAMA, corpus, FP8, "--fp8-recipe delayed", AUDIT, 1, "--metrics-file", tmp_path / "metrics"
    flags += ("--save", tmp_path / "run", "--load", tmp_path / "run")
    train(*flags, "--exit-interval 2")
    train(*flags, "--fp8-margin 17")
    (warning,) = rows(tmp_path / "metrics", "warning")
    assert warning["iteration"] == 3 and ", up from 0." in warning["reason"] and "megafp8 audit" in warning["reason"]


def test_without_fp8_it_is_named_as_idle_and_builds_nothing(corpus):
    run = engines.build(LLAMA, corpus, "--bf16", AUDIT, 1)
    assert any("--fp8-audit-interval" in note and "without --fp8-format" in note for note in run.config.notes)
    assert Fp8AuditLog(run, reporter=None)._audit is None


@pytest.mark.parametrize(
    "flags", ["", "--offload weights activations --recompute-granularity full"], ids=["resident", "offloaded"]
)
def test_the_planner_counts_its_memory(flags, corpus, tmp_path):
    flags = LLAMA, corpus, FP8, "--ffn-hidden-size 512 --train-iters 1", flags
    train(*flags, AUDIT, 1, "--metrics-file", tmp_path / "metrics")
    (real,) = rows(tmp_path / "metrics", "memory")
    with_audit, without = (planned(*flags, "--gpus 1", more)["peak_bytes"] for more in (f"{AUDIT} 100", ""))
    assert with_audit == pytest.approx(real["peak_bytes"], rel=0.01) and with_audit > 1.05 * without


def test_the_planner_counts_its_time():
    """An audit takes a microbatch in BF16, with its forward pass twice. That is less than two of the step's."""
    flags = SMALL, FP8, "--hidden-size 4096 --ffn-hidden-size 11008 --gpus 1 --micro-batch-size 1 --global-batch-size 8"
    plain, each, seldom = (
        1 / planned(*flags, more)["estimated_tokens_per_second"] for more in ("", f"{AUDIT} 1", f"{AUDIT} 100")
    )
    assert 1 / 8 < each / plain - 1 < 2.2 / 8 and seldom - plain == pytest.approx((each - plain) / 100, rel=0.05)
