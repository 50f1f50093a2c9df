"""`--layer-stats-interval`."""

import math
from collections import defaultdict

import pytest
import torch

import megafp8
from benchmarks import watching
from megafp8.engine import layer_statistics
from tests import engines, reference
from tests.extension import zoo
from tests.ranks import run_ranks
from tests.runs import EVERYTHING, GPT, LLAMA, assert_identical, config, layout, rows, stored_state, train, words
from tests.strict import strict_transfers

FP8 = "--bf16 --fp8-format e4m3"
RECIPES = [f"{FP8} --fp8-recipe {name}" for name in ("tensorwise", "delayed", "blockwise")]
DROPOUT = "--hidden-dropout 0.1 --attention-dropout 0.1"
LEAN = "--use-precision-aware-optimizer --main-grads-dtype bf16 --exp-avg-dtype fp8 --exp-avg-sq-dtype fp8"
FULL = "--recompute-granularity full"
SELECTIVE = "--recompute-granularity selective --recompute-modules core_attn mlp"


def norms_by_layer(tensors):
    squares = defaultdict(float)
    for name, tensor in tensors.items():
        layer = {"embedding": "embedding", "positions": "embedding", "final_norm": "output", "output": "output"}
        squares[layer.get(name.partition(".")[0], name[: len("layers.0")])] += float(tensor.double().square().sum())
    return {layer: math.sqrt(total) for layer, total in squares.items()}


def column(figures, name):
    return {layer: fields[name] for layer, fields in figures.layers.items() if name in fields}


def flattened(figures):
    by_layer = {(layer, name): value for layer, fields in figures.layers.items() for name, value in fields.items()}
    names = "amax", "scale", "underflow", "saturated"
    return by_layer | {(cast.layer, cast.tensor, name): getattr(cast, name) for cast in figures.casts for name in names}


class Streams(reference.Variant):
    """Keeps the float64 model's residual stream at each block's output, for each microbatch."""

    def __init__(self):
        self.by_layer = defaultdict(list)

    def between(self, weights, at, x, microbatch, losses):
        self.x = x
        return x

    def after(self, weights, name, branch):
        if name.endswith("mlp_after"):  # The branch has the same gradient as the sum that it is added to.
            branch.retain_grad()
            self.by_layer[name.removesuffix(".mlp_after")].append((self.x + branch, branch))
        return branch


def root_mean_square(tensors):
    return float(torch.cat(tensors).detach().square().mean().sqrt())


@pytest.mark.parametrize(
    "flags", [GPT, f"{LLAMA} --eod-mask-loss --calculate-per-token-loss {FULL}"], ids=["gpt", "llama"]
)
def test_activations_gradients_and_weights_match_float64(flags, corpus):
    run, streams = engines.build(flags, corpus), Streams()
    engines.set_weights(run, weights := engines.random_weights(run))
    batch = engines.next_batch(run)
    _, gradients = reference.reference_step(run.config, weights, batch, variant=streams)
    figures = engines.measured_step(run)
    assert column(figures, "grad_norm") == pytest.approx(norms_by_layer(gradients), rel=1e-5)
    assert column(figures, "weight_norm") == pytest.approx(norms_by_layer(weights), rel=1e-6)
    assert list(streams.by_layer) == ["layers.0", "layers.1"]
    for layer, pairs in streams.by_layer.items():
        expected = dict(
            activation_rms=root_mean_square([x for x, _ in pairs]),
            activation_amax=max(float(x.detach().abs().max()) for x, _ in pairs),
            activation_grad_rms=root_mean_square([branch.grad for _, branch in pairs]),
        )
        assert {name: figures.layers[layer][name] for name in expected} == pytest.approx(expected, rel=1e-5)
    if "positions.weight" not in weights:
        embedded = [weights["embedding.weight"][torch.tensor(each.tokens)] for each in batch]
        assert figures.layers["embedding"]["activation_rms"] == pytest.approx(root_mean_square(embedded), rel=1e-5)


def test_the_loss_scale_is_taken_out(corpus):
    plain, scaled = (
        engines.measured_step(engines.build(LLAMA, corpus, each)) for each in ("", "--fp16 --loss-scale 1024")
    )
    assert flattened(scaled) == pytest.approx(flattened(plain), rel=0.01)  # FP16's rounding.


SGD = megafp8.Extension(optimizer=lambda parameter: megafp8.Rule(torch.optim.SGD, momentum=0.9))


@pytest.mark.parametrize(
    ("flags", "extension"),
    [
        ("", None),
        ("--fp16 --loss-scale 64", None),
        (f"--bf16 --lr 1e-5 {LEAN}", None),  # Far less than a step of BF16, so only the masters show it.
        (f"{FP8} {EVERYTHING} --freeze layers.0 layers.1.k", None),
        ("--bf16", SGD),
        (f"--bf16 --optimizer muon {EVERYTHING}", None),
    ],
    ids=["fp32", "fp16", "lean", "offloaded and frozen", "a user's rule", "muon"],
)
def test_an_update_in_parts_is_the_change_of_the_masters_and_has_the_same_bits(flags, extension, corpus, monkeypatch):
    monkeypatch.setattr(layer_statistics, "MEASURED_AT_ONCE", 384)
    run, plain = (engines.build(LLAMA, corpus, flags, extension=extension) for _ in range(2))
    for _ in range(2):
        before, figures, after = engines.masters(run), engines.measured_step(run), engines.masters(run)
        changes = norms_by_layer({name: after[name] - before[name] for name in before})
        assert column(figures, "update_norm") == pytest.approx(changes, rel=1e-6) and changes["layers.1"] > 0
        engines.step(plain)
    assert_identical(after, engines.masters(plain))


def muon_step(*flags):
    run = engines.build(*flags, "--optimizer muon")
    gradients, before = engines.gradients(run, engines.step(run, apply=False)), engines.masters(run)
    with strict_transfers():
        figures = engines.measured_step(run)
    changes = {name: after - before[name] for name, after in engines.masters(run).items()}
    return figures, norms_by_layer(gradients), norms_by_layer(changes)


@pytest.mark.slow
def test_muon_is_measured_across_ranks_though_it_overwrites_the_gradients(corpus):
    figures, gradients, changes = run_ranks(4, muon_step, LLAMA, corpus, layout(tp=2), "--use-megatron-fsdp")[0]
    assert column(figures, "grad_norm") == pytest.approx(gradients, rel=1e-6)
    assert column(figures, "update_norm") == pytest.approx(changes, rel=1e-6)


def first_figures(flags, *options):
    with strict_transfers():
        return [flattened(engines.measured_step(engines.build(flags, each))) for each in options]


@pytest.mark.slow
@pytest.mark.parametrize(
    "model", [f"{GPT} {DROPOUT}", f"{LLAMA} {zoo.FLAG} --reset-attention-mask"], ids=["gpt", "extended"]
)
def test_no_layout_changes_the_figures(model, corpus):
    flags = f"{model} {corpus} --num-layers 4 --global-batch-size 8 --attention-dropout 0 --adam-eps 1e-4"
    layouts = [
        layout(tp=4),
        f"{layout(tp=2, sp=True, cp=2, sharded=True)} --tp-comm-overlap {SELECTIVE}",
        f"{layout(pp=2, virtual=2)} {FULL}",
        f"--use-megatron-fsdp --num-distributed-optimizer-instances 2 {EVERYTHING}",
    ]
    (alone,), by_rank = first_figures(flags, ""), run_ranks(4, first_figures, flags, *layouts)
    assert all(each == by_rank[0] for each in by_rank)
    for figures in by_rank[0]:
        assert figures == pytest.approx(alone, rel=1e-5)


@pytest.mark.slow
def test_under_fp8_a_split_of_the_tensors_moves_the_sizes_only_by_its_rounding(corpus):
    """A value's cast is off by up to 6%, and a maximum is one value. A norm averages many."""
    flags = f"{LLAMA} {corpus} {FP8} --hidden-size 128 --ffn-hidden-size 128 --seq-length 32 --init-method-std 0.03"
    layouts = f"{layout(tp=2, sp=True)} --tp-comm-overlap", layout(cp=2)
    (alone,) = first_figures(flags, "")
    for figures in run_ranks(2, first_figures, flags, *layouts)[0]:
        assert figures.keys() == alone.keys()
        for suffixes, tolerance in (("_rms", "_norm"), 0.02), ("_amax", 0.06):
            sizes = {key: value for key, value in alone.items() if key[-1].endswith(suffixes)}
            assert {key: figures[key] for key in sizes} == pytest.approx(sizes, rel=tolerance)


def lossy_figures(flags, *options):
    """Of a second step, with weights that span enough octaves for every kind of tensor to underflow."""
    found = []
    for option in options:
        run = engines.build(flags, option)
        weights = engines.random_weights(run)
        engines.set_weights(run, {name: each if each.dim() == 1 else 30 * each**5 for name, each in weights.items()})
        with strict_transfers():
            engines.step(run)
            found.append(flattened(engines.measured_step(run)))
    return found


@pytest.mark.slow
@pytest.mark.parametrize("recipe", RECIPES, ids=lambda flags: flags.split()[-1])
def test_fp8_figures_are_those_of_one_process_wherever_the_casts_are_the_same(recipe, corpus):
    """Tensor and context parallelism are not among these, since there a rank scales its own share of a tensor."""
    flags = f"{LLAMA} {corpus} {recipe} --no-fp8-activations --lr 0 --min-lr 0"
    alone, *others = lossy_figures(flags, "", FULL, SELECTIVE, "--fp8-weight-cache", EVERYTHING)
    others += run_ranks(2, lossy_figures, flags, layout(pp=2), "--use-megatron-fsdp")[0]
    for figures in others:
        assert figures == pytest.approx(alone, rel=1e-5)
    for tensor in "weight", "input", "gradient":
        assert any(value > 0 for key, value in alone.items() if key[1:] == (tensor, "underflow"))
    assert any(value > 0 for key, value in alone.items() if key[-1] == "saturated") == ("delayed" in recipe)
    for name in "underflow", "saturated":
        shares = [value for key, value in alone.items() if key[0].startswith("layers.1.") and key[-1] == name]
        assert len(shares) == 12 and alone["layers.1", name] == max(shares)


@pytest.mark.slow
@pytest.mark.parametrize(
    "flags",
    [f"{RECIPES[0]} {FULL}", f"{RECIPES[1]} {EVERYTHING}", f"--bf16 {zoo.FLAG}"],
    ids=["recomputed", "offloaded", "extended"],
)
def test_a_run_keeps_every_bit(flags, corpus, tmp_path):
    flags = LLAMA, corpus, DROPOUT, flags, "--save"
    train(*flags, tmp_path / "plain")
    train(*flags, tmp_path / "watched", "--layer-stats-interval 2 --metrics-file", tmp_path / "m")
    assert_identical(stored_state(tmp_path / "watched"), stored_state(tmp_path / "plain"))
    assert {row["iteration"] for row in rows(tmp_path / "m", "layer_stats")} == {2, 4}


def test_the_rows_of_a_run_add_up_to_its_gradient_norm(corpus, tmp_path):
    events = pytest.importorskip("tensorboard.backend.event_processing.event_accumulator")
    outputs = "--metrics-file", tmp_path / "m", "--tensorboard-dir", tmp_path / "board"
    train(LLAMA, corpus, FP8, "--first-last-layers-bf16 --num-layers 3 --layer-stats-interval 3", *outputs)
    found = {row.pop("layer"): row for row in rows(tmp_path / "m", "layer_stats")}
    assert list(found) == ["embedding", "layers.0", "layers.1", "layers.2", "output"]
    assert math.hypot(*(row["grad_norm"] for row in found.values())) == pytest.approx(
        rows(tmp_path / "m")[2]["grad_norm"]
    )
    assert [layer for layer, row in found.items() if "underflow" in row] == ["layers.1"]
    assert found["output"].keys() == {"kind", "iteration", "grad_norm", "weight_norm", "update_norm"}
    assert len(rows(tmp_path / "m", "fp8")) == 12
    board = events.EventAccumulator(str(tmp_path / "board")).Reload()
    (point,) = board.Scalars("layer-update-norm/layers.1")
    assert (point.step, point.value) == (3, pytest.approx(found["layers.1"]["update_norm"]))
    assert board.Scalars("fp8-underflow/layers.1.down.input")


def test_an_audit_in_the_same_step_and_the_statistics_leave_each_other_alone(corpus):
    def recorded(flags, kinds):
        settings = config(
            LLAMA, corpus, RECIPES[1], "--fp32-residual-connection --bf16-layers down --train-iters 2", flags
        )
        return [row for row in megafp8.train(settings).metrics if row["kind"] in kinds]

    alone = recorded("--fp8-audit-interval 2", ["fp8_audit"]) + recorded(
        "--layer-stats-interval 2", ["layer_stats", "fp8"]
    )
    both = recorded("--fp8-audit-interval 2 --layer-stats-interval 2", ["fp8_audit", "layer_stats", "fp8"])
    assert both == alone and len(both) == 1 + 4 + 2 * 3 * 3


def test_a_skipped_step_has_its_figures_and_no_update(corpus):
    result = megafp8.train(
        config(LLAMA, corpus, "--fp16 --initial-loss-scale 1e12 --train-iters 1 --layer-stats-interval 1")
    )
    (row,) = (row for row in result.metrics if row.get("layer") == "layers.1")
    assert row["update_norm"] == 0 and row["grad_norm"] is None and row["activation_rms"] > 0


def test_other_steps_are_not_observed(corpus, monkeypatch):
    made = []
    monkeypatch.setattr(layer_statistics.LayerStatistics, "stage", lambda self, stage: (made.append(self), stage)[1])
    train(LLAMA, corpus, "--fp8-stats-interval 1")
    assert not made
    train(LLAMA, corpus, "--layer-stats-interval 3 --eval-iters 1 --eval-interval 3")
    assert len(made) == 1


@pytest.mark.parametrize("flag", watching.WATCHERS)
def test_the_benchmark_times_each_round_after_the_first(flag, corpus):
    seconds = watching.round_seconds(words(LLAMA, corpus, FP8, flag, 2), interval=2, rounds=3)
    assert len(seconds) == 3 and min(seconds) > 0
