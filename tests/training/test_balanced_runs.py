"""Runs with a mixture of experts: what they log, and what becomes of the expert bias."""

from types import SimpleNamespace

import pytest
import torch

import megafp8
from megafp8.checkpoint.average import write_average
from megafp8.checkpoint.restore import restore
from megafp8.errors import UserError
from megafp8.formats.detect import open_checkpoint
from tests.engine.test_balancing import BALANCED, CAPACITY, SINKHORN, biases
from tests.engines import build, step
from tests.reference import reference_logits
from tests.runs import LLAMA, assert_identical, rows, stored_state, train
from tests.training.faults import nan_gradient, resumable, train_with
from tests.training.logs.test_outputs import log_lines, printed

COLUMNS = ["load_balancing_loss", "seq_load_balancing_loss", "global_load_balancing_loss", "z_loss"]
SHORT = "--global-batch-size 4 --bf16 --save-interval 1 --lr-decay-style constant"
RUN = f"{CAPACITY} {SHORT} --log-interval 2"


@pytest.fixture(scope="module")
def finished(corpus, tmp_path_factory):
    """One run's folder and output."""
    folder = tmp_path_factory.mktemp("finished")
    return folder, printed(
        RUN, corpus, *resumable(folder), "--moe-per-layer-logging --tensorboard-dir", folder / "board"
    )


def test_the_log_has_megatron_s_columns_as_means_over_its_interval(finished):
    line, steps = log_lines(finished[1])[-1], rows(finished[0] / "metrics")
    names = list(line)
    assert names[names.index("lm loss") + 1 : names.index("loss scale")] == COLUMNS
    assert [line[name] for name in COLUMNS] == pytest.approx([(steps[2][n] + steps[3][n]) / 2 for n in COLUMNS])


def test_each_layer_has_a_row_with_each_log_line(finished):
    found = rows(finished[0] / "metrics", "experts")
    assert [(row["iteration"], row["layer"]) for row in found] == [(i, f"layers.{n}") for i in (1, 2, 4) for n in "023"]
    pairs = 4 * 16 * 4
    for row in found:
        assert max(row["loads"]) == 2 * 13 and row["peak_load"] == 26 / (pairs / 8)  # Twice a microbatch's capacity.
        assert row["dropped"] == 1 - sum(row["loads"]) / pairs and row["idle_experts"] == row["loads"].count(0)
    last = rows(finished[0] / "metrics")[-1]
    assert [sum(row[name] for row in found[-3:]) / 3 for name in COLUMNS] == pytest.approx([last[n] for n in COLUMNS])


def test_tensorboard_has_them_by_layer_too(finished):
    accumulator = pytest.importorskip("tensorboard.backend.event_processing.event_accumulator")
    board = accumulator.EventAccumulator(str(finished[0] / "board")).Reload()
    last, layers = rows(finished[0] / "metrics")[-1], rows(finished[0] / "metrics", "experts")[-3:]
    for name in COLUMNS:
        assert board.Scalars(name)[-1].value == pytest.approx(last[name])
        assert board.Scalars(f"moe/{name}_layer_2")[-1].value == pytest.approx(layers[1][name])
    assert board.Scalars("moe/dropped")[-1].value == pytest.approx(max(row["dropped"] for row in layers))


def test_a_resumed_run_has_the_same_bits(finished, corpus, tmp_path):
    train(RUN, corpus, "--load", finished[0], "--ckpt-step 2 --save", tmp_path)
    assert_identical(stored_state(tmp_path), stored_state(finished[0]))


def test_the_bias_stays_fp32_in_a_bf16_model_and_in_a_mean(finished, tmp_path):
    stored = [biases(stored_state(finished[0], at, moments=False)) for at in (1, 4)]
    assert not torch.equal(stored[1], stored[1].bfloat16().float())
    network = megafp8.load_model(finished[0], torch.bfloat16).network()
    assert torch.equal(biases({each.name: each.read() for each in network.parameters}), stored[1])
    write_average([open_checkpoint(str(finished[0]), at) for at in (1, 4)], [0.5, 0.5], tmp_path / "mean")
    torch.testing.assert_close(biases(stored_state(tmp_path / "mean", moments=False)), sum(stored) / 2)


def test_going_back_to_a_checkpoint_takes_the_bias_back(finished, corpus):
    run = build(RUN, corpus)
    step(run)
    restore(run.engine, open_checkpoint(str(finished[0]), 3), resumes=True)
    read = {each.name: each.read() for each in run.engine.model.parameters}
    assert torch.equal(biases(read), biases(stored_state(finished[0], 3, moments=False)))


def test_a_skipped_step_leaves_the_bias(corpus, tmp_path):
    train_with({2: nan_gradient}, BALANCED, SHORT, corpus, *resumable(tmp_path), "--train-iters 3 --save-interval 3")
    assert float(biases(stored_state(tmp_path, moments=False)).abs().max()) == pytest.approx(2e-3)


def test_a_checkpoint_alone_routes_as_sinkhorn_s_run_evaluates(corpus, tmp_path):
    train(SINKHORN, corpus, "--train-iters 1 --moe-router-topk-scaling-factor 3 --save", tmp_path)
    checkpoint, tokens = open_checkpoint(str(tmp_path)), torch.arange(32).view(2, 16)
    assert checkpoint.model.moe_router_pre_softmax and checkpoint.model.moe_router_topk_scaling_factor is None
    weights = {name: tensor.double() for name, tensor in stored_state(tmp_path, moments=False).items()}
    batch = SimpleNamespace(tokens=tokens.numpy(), document_starts=None)
    wanted = reference_logits(checkpoint.model, weights, batch)
    torch.testing.assert_close(megafp8.load_model(tmp_path)(tokens), wanted.float())


def test_routing_follows_the_checkpoint_unless_given_and_shapes_must_agree(finished, corpus):
    shapes = f"""{LLAMA} --num-layers 4 --moe-layer-freq [1,0,1,1] --num-experts 8 --moe-ffn-hidden-size 16
        --moe-router-enable-expert-bias --train-iters 1 --pretrained-checkpoint {finished[0]} {corpus}"""
    output = printed(shapes, "--moe-router-score-function sqrtsoftplus")
    assert (
        "--moe-router-topk is 4, as in the checkpoint" in output and "sqrtsoftplus replaces the checkpoint's" in output
    )
    with pytest.raises(UserError, match="--moe-ffn-hidden-size is 32 in the flags but 16 in the checkpoint"):
        train(shapes, "--moe-ffn-hidden-size 32")


@pytest.mark.parametrize("flags", ["", "--use-checkpoint-args"])
def test_to_a_dense_run_the_flags_of_experts_are_no_change(flags, corpus, tmp_path):
    train(LLAMA, corpus, *resumable(tmp_path), "--exit-interval 2", flags)
    output = printed(LLAMA, corpus, *resumable(tmp_path), "--moe-router-topk 8 --moe-aux-loss-coeff 1", flags)
    assert "--moe-router-topk, --moe-aux-loss-coeff (without --num-experts)" in output and output.count("--moe") == 2
    assert len(rows(tmp_path / "metrics")) == 4 and not rows(tmp_path / "metrics", "experts")


def test_the_summary_tells_a_run_that_continues_a_model_that_it_lacks_its_balancing(corpus, tmp_path):
    flags = "--num-experts 4 --moe-aux-loss-coeff 0.01 --moe-expert-capacity-factor 1.5 --train-iters 1 --save"
    output = printed(LLAMA, corpus, flags, tmp_path)
    assert "balanced by aux_loss x 0.01; tokens are dropped beyond a capacity factor of 1.5" in output
    output = printed(LLAMA, corpus, "--train-iters 1 --use-checkpoint-args --pretrained-checkpoint", tmp_path)
    assert "no load balancing (see --moe-aux-loss-coeff); dropless" in output


def test_a_pattern_that_matches_nothing_is_shown_one_expert_for_all(corpus):
    with pytest.raises(UserError, match=r"layers\.N\.experts\.J\.down\.weight, final_norm\.weight"):
        train(LLAMA, corpus, "--num-experts 64 --freeze expertz")
