"""Muon's steps against float64 and `torch.optim.Muon`, at every layout, and its state across a resume."""

import math
import re
from collections import Counter
from unittest.mock import patch

import pytest
import torch

import megafp8
from benchmarks.optimizers import steps_for
from megafp8.config.muon import MuonConfig
from megafp8.errors import UserError
from megafp8.optim import portions
from megafp8.optim.muon import exchange, matrices, rule
from megafp8.optim.muon.newton_schulz import COEFFICIENTS, NewtonSchulz, step_flops
from tests import engines
from tests.ranks import run_ranks
from tests.reference import assert_tensors_close
from tests.runs import EVERYTHING, GPT, LLAMA, assert_identical, layout, relative_error, rows, stored_state, train
from tests.strict import strict_transfers

MUON = "--optimizer muon"
EXACT = f"{MUON} --muon-fp32-matmul-prec high"
LR, DECAY, CLIP = 0.01, 0.5, 0.3
RATES = f"--lr {LR} --lr-decay-style constant --weight-decay {DECAY} --clip-grad {CLIP}"
NARROW = "--bf16 --use-precision-aware-optimizer"
SIMPLE = 3.4445, -4.7750, 2.0315


def by_singular_values(matrix, polynomials):
    """What the iteration amounts to, by another road."""
    left, values, right = torch.linalg.svd(matrix.double(), full_matrices=False)
    values = values / values.norm()
    for a, b, c in polynomials:
        values = a * values + b * values**3 + c * values**5
    return left * values @ right


def orthogonalised(matrix, **settings):
    iteration = NewtonSchulz(MuonConfig(**settings))
    batch = matrix.to(iteration.dtype, copy=True)[None]
    iteration(batch, *torch.full((2, 2 * matrix.numel()), torch.nan, dtype=iteration.dtype))
    return batch[0].float()


def noise(*shape):
    return torch.randn(shape, generator=torch.Generator().manual_seed(0))


@pytest.mark.parametrize("shape", [(24, 40), (40, 24)])
@pytest.mark.parametrize("kind", COEFFICIENTS)
def test_the_iteration_maps_each_singular_value_by_its_polynomials(kind, shape):
    table = COEFFICIENTS[kind]
    eleven = (3 * table if kind in ("quintic", "aol") else table + 11 * table[-1:])[:11]
    found = orthogonalised(
        noise(*shape), muon_coefficient_type=kind, muon_num_ns_steps=11, muon_fp32_matmul_prec="high"
    )
    assert relative_error(found, math.sqrt(40) * by_singular_values(noise(*shape), eleven)) < 2e-4


def test_no_direction_gives_no_update():
    assert not orthogonalised(torch.zeros(8, 16)).any()


def test_in_bf16_it_steps_as_torchs_muon_does():
    weight = torch.nn.Parameter(torch.zeros(48, 32))
    weight.grad = noise(48, 32)
    torch.optim.Muon([weight], lr=1.0, nesterov=False, adjust_lr_fn="original").step()
    ours = orthogonalised(weight.grad, muon_coefficient_type="simple", muon_scale_mode="shape_scaling")
    assert relative_error(-ours, weight.detach()) < 0.03  # Each is 1 to 2% from the exact result.


def expected_moves(start, gradients_by_step, joined, nesterov, cut):
    """In float64, of the matrices that Muon takes. `cut` gives the indices of the parts that it orthogonalises."""
    groups = {}
    for name, gradient in gradients_by_step[0].items():
        if gradient.dim() == 2 and not name.startswith(("embedding", "output")):
            groups.setdefault(re.sub(joined, ".q.", name.replace(".gate.", ".up.")), []).append(name)
    moves = {}
    for names in groups.values():
        first = torch.cat([start[name] for name in names]).double()
        weight, momentum = first.clone(), torch.zeros_like(first)
        for gradients in gradients_by_step:
            norm = math.sqrt(sum(float(each.double().square().sum()) for each in gradients.values()))
            assert norm > CLIP
            gradient = torch.cat([gradients[name] for name in names]).double() * CLIP / (norm + 1e-6)
            momentum = 0.8 * momentum + 0.2 * gradient
            direction = 0.8 * momentum + 0.2 * gradient if nesterov else momentum
            weight *= 1 - LR * DECAY
            for part in cut(names, weight):
                size = math.sqrt(max(direction[part].shape))
                weight[part] -= LR * 0.5 * size * by_singular_values(direction[part], [SIMPLE] * 4)
        moves |= zip(names, (weight - first).split([len(start[name]) for name in names]), strict=True)
    return moves


def whole(names, weight):
    return [...]


def halves(names, weight):
    """Two tensor-parallel ranks' shares."""
    if names[0].startswith("positions"):
        return [...]
    if re.search("attention_out|down", names[0]):
        return [(slice(None), half) for half in torch.arange(weight.shape[1]).chunk(2)]
    return [half.flatten() for half in torch.arange(len(weight)).view(len(names), 2, -1).unbind(1)]


def check_against_float64(*flags, cut=whole):
    """The peer gets our gradients, so 16-bit runs too must keep FP32's accuracy in their masters."""
    settings = "--muon-momentum 0.8 --muon-extra-scale-factor 0.5 --muon-coefficient-type simple --muon-num-ns-steps 4"
    with strict_transfers() as in_flight:
        run = engines.build(*flags, EXACT, RATES, settings)
        engines.set_weights(run, start := engines.random_weights(run))
        gradients_by_step = []
        for step in range(1, 4):
            outcome = engines.step(run, apply=False)
            gradients_by_step.append(engines.gradients(run, outcome))
            run.engine.apply(outcome, step, run.schedule.at(0))
            run.progress.consumed_samples += run.batches.final_size
        masters = engines.masters(run)
    assert not in_flight
    muon = run.config.muon
    joined = r"\.[kv]\." if muon.muon_no_split_qkv else r"\.q\."
    expected = expected_moves(start, gradients_by_step, joined, muon.muon_nesterov, cut)
    assert len(expected) >= 12
    assert_tensors_close({name: masters[name] - start[name] for name in expected}, expected)
    return run


@pytest.mark.parametrize(
    "flags",
    [
        GPT,
        f"{LLAMA} --muon-nesterov --bf16 --fp8-format hybrid",
        f"{LLAMA} --muon-no-split-qkv --fp16 --loss-scale 256",
        rf"{LLAMA} --freeze 0\.gate 1\.k",
    ],
    ids=["gpt", "nesterov-fp8", "joined-fp16", "frozen"],
)
def test_masters_follow_float64(flags, corpus):
    check_against_float64(flags, corpus)


def test_all_else_follows_adamw(corpus):
    with_muon, with_adam = (engines.build(GPT, corpus, RATES, flag) for flag in (MUON, ""))
    engines.step(with_muon), engines.step(with_adam)
    ours, theirs = engines.masters(with_muon), engines.masters(with_adam)
    same = [name for name in ours if torch.equal(ours[name], theirs[name])]
    assert same == [name for name in ours if ours[name].dim() == 1 or name == "embedding.weight"]


def in_small_pieces():
    """So that a tiny model takes many waves, chunks and portions."""
    matrices.WAVE, portions.PORTION = 1, 512
    rule.CHUNK = exchange.CHUNK = 256


def check_layouts(corpus, *layouts):
    """Returns the matrices that this rank orthogonalised at each layout, by shape."""
    in_small_pieces()
    counts, iterate = [], NewtonSchulz.__call__

    def counted(self, batch, *scratch):
        counts[-1][batch.shape[1:]] += len(batch)
        iterate(self, batch, *scratch)

    with patch.object(NewtonSchulz, "__call__", counted):
        for flags in layouts:
            counts.append(Counter())
            check_against_float64(flags, corpus, "--global-batch-size 8", cut=halves if "blockwise" in flags else whole)
    return counts


@pytest.mark.slow
def test_on_four_ranks_each_matrix_is_orthogonalised_once_and_follows_float64(corpus):
    layouts = [
        "",
        layout(sharded=True),
        f"{layout(tp=2, sharded=True)} --bf16 --fp8-format hybrid --offload optimizer --fp8-param-gather",
        f"{layout(tp=2, sp=True)} --muon-tp-mode distributed",
        layout(tp=2, cp=2, sharded=True),
        layout(tp=4),  # Two ranks hold each K and V.
        f"--use-megatron-fsdp --num-distributed-optimizer-instances 2 {EVERYTHING}",
        f"{layout(pp=2)} --use-megatron-fsdp",
    ]
    others = [
        f"{LLAMA} {layout(tp=4)} --muon-no-split-qkv",
        f"{GPT} {layout(tp=2, sp=True, sharded=True)} --swiglu --muon-tp-mode blockwise",
        f"{GPT} {layout(tp=2, pp=2, virtual=2)} --num-layers 4",
        rf"{LLAMA} {layout(tp=2, sharded=True)} --freeze 0\.gate 1\.k",
    ]
    by_rank = run_ranks(4, check_layouts, corpus, *(f"{LLAMA} {flags}" for flags in layouts), *others)
    a_step = {(32, 32): 4, (16, 32): 4, (96, 32): 2, (32, 48): 2}
    for flags, counts in zip(layouts, zip(*by_rank, strict=True), strict=False):
        assert sum(counts, Counter()) == {shape: 3 * count for shape, count in a_step.items()}, flags
        work = [sum(count * step_flops(shape) for shape, count in own.items()) for own in counts]
        assert max(work) < 1.25 * sum(work) / 4, flags


@pytest.mark.parametrize("owners", [1, 2, 3, 8, 16, 24, 64, 1024])
def test_the_work_of_llama_3_8b_is_balanced_and_bounded(owners):
    shapes = 32 * [(4096, 4096), (1024, 4096), (1024, 4096), (4096, 4096), (28672, 4096), (4096, 14336)]
    waves, costs = matrices.deal(shapes, owners), [step_flops(shape) for shape in shapes]
    assert sorted(index for wave in waves for own in wave.values() for index in own) == list(range(len(shapes)))
    assert max(sum(math.prod(shapes[at]) for at in own) for wave in waves for own in wave.values()) <= 28672 * 4096
    longest = sum(max(sum(costs[at] for at in own) for own in wave.values()) for wave in waves)
    assert longest <= 1.15 * max(sum(costs) / owners, max(costs))


def trained(folder, *flags, ranks=1):
    train(LLAMA, MUON, *flags, "--save", folder, ranks=ranks)
    return stored_state(folder)


def test_offloading_changes_no_bit(corpus, tmp_path):
    flags = corpus, NARROW, "--main-grads-dtype bf16 --exp-avg-dtype fp8 --muon-nesterov --fp8-format hybrid"
    assert_identical(trained(tmp_path / "host", *flags, EVERYTHING), trained(tmp_path / "device", *flags))


@pytest.mark.parametrize(("dtype", "size", "error"), [("bf16", 2, 0.005), ("fp8", 1, 0.05)])
def test_a_narrow_momentum_stays_near_the_exact_one(dtype, size, error, corpus, tmp_path):
    flags = corpus, NARROW, "--lr 1e-6"  # So that both runs meet the same gradients.
    ours, exact = trained(tmp_path / "narrow", *flags, "--exp-avg-dtype", dtype), trained(tmp_path / "wide", *flags)
    momenta = {name: each for name, each in exact.items() if name.startswith("momentum_buffer/")}
    assert len(momenta) == 14 and 0 < relative_error(ours, momenta) < error
    buckets = engines.build(LLAMA, MUON, *flags, "--exp-avg-dtype", dtype).engine.optimizer.buckets
    held = [bucket.held.state for bucket in buckets if bucket.parameters[0].kind == "matrix"]
    assert {(slot, each.values.itemsize) for state in held for slot, each in state.items()} == {(rule.MOMENTUM, size)}


@pytest.mark.parametrize("dtype", ["fp32", "bf16", "fp8"])
def test_a_resume_is_exact(dtype, corpus, tmp_path):
    flags = corpus, NARROW, "--exp-avg-dtype", dtype, "--save-interval 2"
    straight = trained(tmp_path / "a", *flags)
    assert_identical(trained(tmp_path / "b", *flags, "--load", tmp_path / "a", "--ckpt-step 2"), straight)


@pytest.mark.slow
def test_a_resume_at_another_layout_or_width_goes_on_alike(corpus, tmp_path):
    flags = corpus, EXACT, "--global-batch-size 8 --save-interval 2"
    straight = trained(tmp_path / "a", *flags, layout(tp=2, sharded=True), ranks=4)
    resume = "--load", tmp_path / "a", "--ckpt-step 2"
    assert_tensors_close(trained(tmp_path / "b", *flags, *resume, "--use-megatron-fsdp", ranks=2), straight)
    narrow = trained(tmp_path / "c", *flags, *resume, "--use-precision-aware-optimizer --exp-avg-dtype fp8")
    assert relative_error(narrow, {name: each for name, each in straight.items() if "momentum" in name}) < 0.05


@pytest.mark.parametrize(("then", "now"), [("adam", "muon"), ("muon", "adam")])
def test_another_optimizer_resumes_only_without_the_state(then, now, corpus, tmp_path):
    train(LLAMA, corpus, "--optimizer", then, "--exit-interval 2 --save", tmp_path)
    flags = LLAMA, corpus, "--optimizer", now, "--load", tmp_path
    with pytest.raises(UserError, match=f"has --optimizer {now}, .* had --optimizer {then}.*--no-load-optim"):
        engines.build(*flags)
    run = engines.build(*flags, "--no-load-optim")
    assert (run.progress.iteration, run.progress.adam_steps) == (2, 0)
    assert f"--optimizer: {then} -> {now}" in [change.text for change in run.changes]


def test_an_extensions_rule_comes_first(corpus):
    """Its state has the same name as Muon's."""
    sgd = megafp8.Rule(torch.optim.SGD, momentum=0.9)
    extension = megafp8.Extension(name="sgd", optimizer=lambda each: sgd if "down" in each.name else None)
    run = engines.build(
        LLAMA, MUON, corpus, "--lr-decay-style constant --weight-decay 0 --clip-grad 0", extension=extension
    )
    before, gradients = engines.masters(run), engines.gradients(run, engines.step(run, apply=False))
    engines.step(run)
    after, name = engines.masters(run), "layers.0.down.weight"
    assert relative_error(before[name] - after[name], 3e-3 * gradients[name]) < 1e-3
    assert len(run.engine.optimizer.directions.matrices) == 10


def test_the_log_counts_the_zeros_of_the_gradients_and_not_of_the_updates(corpus, capsys):
    """A channel that squared ReLU never lets through has no gradient in that step, but may have momentum."""
    flags = GPT, corpus, "--squared-relu --seq-length 2 --global-batch-size 2 --lr 0 --log-interval 1"
    counts = []
    for optimizer in "", MUON:
        train(*flags, "--log-num-zeros-in-grad", optimizer)
        counts.append(re.findall(r"num zeros: (\d+)", capsys.readouterr().out))
    assert len(counts[0]) == 4 and counts[0] == counts[1]


@pytest.mark.slow
def test_dist_muon_shards_the_state(corpus, tmp_path):
    train(LLAMA, corpus, "--optimizer dist_muon --metrics-file", tmp_path / "two", ranks=2)
    train(LLAMA, corpus, MUON, "--metrics-file", tmp_path / "one")
    one, two = (rows(tmp_path / name, "memory")[0]["optimizer_bytes"] for name in ("one", "two"))
    assert two == pytest.approx(one / 2, rel=0.02)


@pytest.mark.parametrize(
    "flags",
    ["--muon-scalar-optimizer lion", "--muon-fp32-matmul-prec low", "--muon-coefficient-type x", "--muon-of-a-fork 2"],
)
def test_what_is_not_built_is_refused_by_name_and_passed_over_beside_adam(flags, corpus):
    name = flags.split()[0]
    with pytest.raises(UserError, match=name):
        engines.build(LLAMA, corpus, MUON, flags)
    assert any(f"{name} (with --optimizer adam)" in note for note in engines.build(LLAMA, corpus, flags).config.notes)


def test_the_benchmark_interpolates_only_between_lengths_that_it_ran():
    losses = {100: 5.0, 400: 4.0, 800: 3.8}
    assert [steps_for(target, losses) for target in (5.1, 4.5, 3.7)] == [None, 200, None]


def test_statistics_by_layer_see_the_gradients_and_muons_update(corpus, tmp_path):
    flags = LLAMA, corpus, "--train-iters 1 --layer-stats-interval 1 --metrics-file"
    train(*flags, tmp_path / "adam")
    train(*flags, tmp_path / "muon", MUON, "--save", tmp_path / "saved")
    ours, theirs = (rows(tmp_path / name, "layer_stats") for name in ("muon", "adam"))
    assert [row["grad_norm"] for row in ours] == pytest.approx([row["grad_norm"] for row in theirs])
    before, after = engines.masters(engines.build(LLAMA, corpus)), stored_state(tmp_path / "saved")
    change = torch.cat([(after[name] - before[name]).flatten() for name in before if name.startswith("layers.0.")])
    assert (ours[1]["layer"], ours[1]["update_norm"]) == ("layers.0", pytest.approx(float(change.norm()), rel=1e-5))
