"""Whole steps against `torch.optim.AdamW`, and the memory that the optimizer keeps."""

import dataclasses
import math

import numpy as np
import pytest
import torch

from megafp8.config import PrecisionConfig
from megafp8.hardware import GPUS
from megafp8.optim.loss_scale import LossScale
from megafp8.planner.dry_run.step import dry_engine
from tests import engines
from tests.planner.plans import settled
from tests.ranks import run_ranks
from tests.reference import assert_tensors_close
from tests.runs import GPT, LLAMA, assert_identical, layout, relative_error, rows, stored_state, train

FP8_MOMENTS = "--use-precision-aware-optimizer --exp-avg-dtype fp8 --exp-avg-sq-dtype fp8"


@pytest.mark.parametrize("precision", ["", "--bf16", "--fp16 --loss-scale 256"])
def test_masters_follow_adamw_with_clipping_and_megatrons_decay_groups(precision, corpus):
    """The peer gets our gradients, so 16-bit runs too must keep FP32's accuracy in their masters."""
    rates = "--lr 0.01 --decoupled-lr 0.03 --lr-decay-style constant --weight-decay 0.5 --clip-grad 0.3"
    run = engines.build(GPT, corpus, rates, "--adam-beta2 0.9 --untie-embeddings-and-output-weights", precision)
    # A key's bias has next to no gradient, and beside a weight of 0.15 FP32 could not hold so small a move.
    start = {name: tensor * (not name.endswith("k.bias")) for name, tensor in engines.random_weights(run).items()}
    engines.set_weights(run, start)
    theirs = {name: tensor.double() for name, tensor in start.items()}
    groups = [
        dict(
            params=[t], lr=0.03 if name.startswith(("embedding", "output")) else 0.01, weight_decay=0.5 * (t.dim() > 1)
        )
        for name, t in theirs.items()
    ]
    peer = torch.optim.AdamW(groups, betas=(0.9, 0.9), eps=1e-8, foreach=False)
    for _ in range(4):
        for name, gradient in engines.gradients(run, engines.step(run)).items():
            theirs[name].grad = gradient.double()
        assert torch.nn.utils.clip_grad_norm_(theirs.values(), 0.3) > 0.3
        peer.step()
    moved = [{name: each[name] - start[name] for name in start} for each in (engines.masters(run), theirs)]
    assert_tensors_close(*moved)


def masked(microbatch, unmasked):
    """The microbatch with only the first few targets of each sample left."""
    return dataclasses.replace(microbatch, loss_mask=np.arange(16) < np.array(unmasked)[microbatch.sample_ids, None])


def gradients_under_masks(unmasked, *flags):
    run = engines.build(LLAMA, "--global-batch-size 2", *flags)
    microbatches = run.streams.train.microbatches(0, 2, run.engine.grid.dp.rank)
    outcome = run.engine.compute_gradients([masked(each, unmasked) for each in microbatches], 1)
    return outcome, engines.gradients(run, outcome)


@pytest.mark.slow
@pytest.mark.parametrize("unmasked", [(1, 15), (0, 7)])
def test_per_token_loss_does_not_depend_on_how_samples_are_grouped(unmasked, corpus):
    """With (0, 7), one microbatch or one rank has no target at all."""
    flags = corpus, "--calculate-per-token-loss --micro-batch-size 1"
    whole, expected = gradients_under_masks(unmasked, corpus)  # One microbatch, where the two means are the same.
    results = [gradients_under_masks(unmasked, *flags), run_ranks(2, gradients_under_masks, unmasked, *flags)[0]]
    results.append(run_ranks(2, gradients_under_masks, unmasked, *flags, layout(cp=2))[0])
    for outcome, gradients in results:
        assert (outcome.tokens, outcome.loss) == (sum(unmasked), pytest.approx(whole.loss, rel=1e-6))
        assert_tensors_close(gradients, expected)


def test_by_default_an_empty_microbatch_adds_zero_to_the_mean_of_means(corpus):
    _, expected = gradients_under_masks((0, 7), corpus)
    _, gradients = gradients_under_masks((0, 7), corpus, "--micro-batch-size 1")
    assert_tensors_close({name: 2 * tensor for name, tensor in gradients.items()}, expected)


def test_a_step_without_any_target_is_reported_and_changes_no_weight(tmp_path):
    flags = LLAMA, "--mock-data --vocab-size 1 --eod-mask-loss --train-iters 2"  # Every token is the end of document.
    train(*flags, "--save", tmp_path, "--metrics-file", tmp_path / "metrics")
    skips = [row["reason"] for row in rows(tmp_path / "metrics", "event") if row["event"] == "skip"]
    assert len(skips) == 2 and "masked" in skips[0]
    assert_identical(stored_state(tmp_path, moments=False), engines.masters(engines.build(*flags)))


@pytest.mark.slow
def test_fp16_finds_its_loss_scale_and_then_follows_fp32(corpus, tmp_path):
    train(LLAMA, corpus, "--fp16 --train-iters 40 --lr-decay-style constant --metrics-file", tmp_path / "fp16")
    train(LLAMA, corpus, "--train-iters 40 --lr-decay-style constant --metrics-file", tmp_path / "fp32")
    skipped = [row["iteration"] for row in rows(tmp_path / "fp16", "event") if row["event"] == "skip"]
    first_clean = next(step for step in range(1, 40) if step not in skipped)
    assert 10 < first_clean < 20, "2^32 must halve to about 2^17, and that is no fault"
    losses = [row["lm_loss"] for row in rows(tmp_path / "fp16")]
    assert np.mean(losses[-5:]) < np.mean(losses[:first_clean]) - 0.3
    assert losses[0] == pytest.approx(rows(tmp_path / "fp32")[0]["lm_loss"], rel=2**-11)


def test_the_loss_scale_halves_after_its_hysteresis_and_doubles_after_its_window():
    settings = PrecisionConfig(fp16=True, initial_loss_scale=8, min_loss_scale=2, loss_scale_window=2, hysteresis=2)
    scale, values = LossScale.restored(settings, None), []
    for overflowed in (1, 1, 1, 1, 0, 0, 1, 0, 1):
        scale.observe(bool(overflowed), settings)
        values.append(scale.value)
    assert values == [8, 4, 2, 2, 2, 4, 4, 4, 2]


def bytes_per_parameter(*flags):
    """What one more layer costs in storage that outlives a step, on this rank."""
    sizes = "--mock-data --bf16 --hidden-size 256 --ffn-hidden-size 768 --global-batch-size 8 --ddp-bucket-size 9999999"
    held, parameters = [], []
    for layers in (1, 2):
        before = engines.live_bytes()
        run = engines.build(LLAMA, *flags, sizes, "--num-layers", layers)
        engines.step(run)
        run.engine.optimizer.drain()
        held.append(engines.live_bytes() - before)
        parameters.append(sum(math.prod(parameter.shape) for parameter in run.engine.model.parameters))
        run.streams.close()
        del run
    return (held[1] - held[0]) / (parameters[1] - parameters[0])


@pytest.mark.slow
@pytest.mark.parametrize("ranks", [1, 2, 4])
@pytest.mark.parametrize(("flags", "unsharded"), [("", 6), ("--grad-reduce-in-bf16", 4), ("--fp8-format hybrid", 6)])
def test_resident_state_is_weights_gradients_and_a_share_of_ten_bytes(ranks, flags, unsharded):
    """The gains, a thousandth of this layer, keep FP32 gradients."""
    for size in run_ranks(ranks, bytes_per_parameter, layout(sharded=True), flags):
        assert size == pytest.approx(unsharded + 10 / ranks, abs=0.002)


@pytest.mark.slow
def test_state_is_within_8_2_bytes_with_fp8_moments():
    assert 8 < bytes_per_parameter("--fp8-format hybrid --main-grads-dtype bf16", FP8_MOMENTS) <= 8.2


@pytest.mark.slow
def test_fp8_parameter_gather_saves_memory_and_changes_no_bit(corpus):
    flags = layout(sharded=True), "--bf16 --fp8-format hybrid --global-batch-size 8"
    assert run_ranks(4, bytes_per_parameter, *flags, "--fp8-param-gather")[0] == pytest.approx(5 + 12 / 4, abs=0.002)
    options = "", "--fp8-param-gather", "--fp8-param-gather --fp8-weight-cache"
    plain, *gathered = (run_ranks(4, engines.trajectory, LLAMA, corpus, *flags, option)[0] for option in options)
    for result in gathered:
        assert_identical(result.weights, plain.weights)


def test_the_scales_of_weights_held_in_fp8_are_aligned_as_a_product_needs():
    flags = LLAMA, "--bf16 --fp8-format hybrid --fp8-param-gather --global-batch-size 8", layout(sharded=True)
    engine, _ = dry_engine(settled(*flags, gpus=4), GPUS["h100"], 0)
    scales = [parameter.scale for parameter in engine.model.parameters if parameter.in_fp8_gemm]
    assert [scale.data_ptr() % 16 for scale in scales] == [0] * 8


@pytest.mark.slow
@pytest.mark.parametrize("moments", [FP8_MOMENTS, FP8_MOMENTS.replace("fp8", "bf16")], ids=["fp8", "bf16"])
def test_narrow_moments_track_fp32_ones_and_do_not_depend_on_sharding(moments, corpus):
    """0.06 is the bound on the one-byte codes' error in an update."""
    flags = LLAMA, corpus, "--hidden-size 128 --adam-eps 1e-5"
    start = engines.masters(engines.build(*flags))
    exact, narrow = (engines.trajectory(*flags, extra).weights for extra in ("", moments))
    assert 0 < relative_error(*({name: each[name] - start[name] for name in start} for each in (narrow, exact))) < 0.06
    whole, sharded = (
        run_ranks(2, engines.trajectory, *flags, moments, "--clip-grad 0", layout(sharded=x)) for x in (False, True)
    )
    assert_identical(sharded[0].weights, whole[0].weights)


@pytest.mark.slow
def test_fp8_moments_keep_replicas_identical_under_every_kind_of_parallelism(corpus):
    flags = GPT, corpus, "--hidden-size 128 --group-query-attention --bf16 --fp8-format hybrid --grad-reduce-in-bf16"
    result = run_ranks(8, engines.trajectory, *flags, FP8_MOMENTS, layout(tp=2, sp=True, pp=2, sharded=True))[0]
    assert result.losses == pytest.approx(engines.trajectory(*flags, FP8_MOMENTS).losses, rel=2**-6)
