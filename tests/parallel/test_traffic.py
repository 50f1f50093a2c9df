"""The bytes that a step sends, against the least that its layout needs, and when it sends them."""

import math
from collections import Counter

import pytest

from megafp8.model.outline import logical_shapes
from tests import engines
from tests.ranks import run_ranks
from tests.runs import LLAMA, config, layout

# No tensor needs padding: sizes are multiples of 256, so that two ranks' shards are aligned too.
MODEL = f"{LLAMA} --mock-data --bf16 --hidden-size 256 --ffn-hidden-size 256 --vocab-size 256 --num-layers 4"
LAYERS, TOKENS, HIDDEN, MICROBATCHES = 4, 32, 256, 2
STREAM = TOKENS * HIDDEN * 2  # Bytes of one microbatch's activations.
SHAPES = logical_shapes(config(MODEL).replace(vocabulary=256).model)
PARAMETERS = sum(map(math.prod, SHAPES.values()))
GAINS = (2 * LAYERS + 1) * HIDDEN
MATRICES = PARAMETERS - GAINS - 2 * 256 * HIDDEN


def sent_in_a_step(*flags):
    """Bytes by (group, collective), without the few numbers of the step's one report."""
    run = engines.build(MODEL, *flags)
    traffic = run.engine.grid.world.traffic
    before = Counter(traffic.sent_bytes)
    engines.step(run)
    run.engine.optimizer.drain()
    sent = dict(traffic.sent_bytes - before)
    assert sent.pop(("world", "all_reduce")) <= 128 and traffic.calls["world", "all_reduce"] == 1
    return sent


def on_two_ranks(*flags):
    """Each of two ranks sends half of a tensor to gather or scatter it, and twice that to all-reduce it."""
    first, second = run_ranks(2, sent_in_a_step, *flags)
    assert first == second
    return first


@pytest.mark.slow
def test_data_parallelism_sends_each_gradient_once():
    assert on_two_ranks() == {("data", "all_reduce"): 4 * PARAMETERS}
    sharded = {("data", "reduce_scatter"): 4 * PARAMETERS // 2, ("data", "all_gather"): 2 * PARAMETERS // 2}
    assert on_two_ranks(layout(sharded=True)) == sharded


def test_bf16_sync_halves_the_bytes_of_the_blocks_gradients():
    assert on_two_ranks(layout(sharded=True), "--grad-reduce-in-bf16") == {
        ("data", "all_to_all"): 2 * MATRICES // 2,
        ("data", "reduce_scatter"): 4 * (PARAMETERS - MATRICES) // 2,
        ("data", "all_gather"): 2 * PARAMETERS // 2,
    }


def test_tensor_parallelism_reduces_once_a_sublayer_each_way():
    assert on_two_ranks(layout(tp=2)) == {
        ("tp", "all_reduce"): MICROBATCHES * (4 * LAYERS + 2) * STREAM,  # With the embedding and the loss.
        ("tp", "all_gather"): MICROBATCHES * 3 * TOKENS * 4,  # The loss's statistics.
    }


@pytest.mark.slow
@pytest.mark.parametrize(("precision", "element"), [("", 2), ("--fp8-format hybrid", 1)])
def test_sequence_parallelism_gathers_fp8_as_bytes(precision, element):
    """A sublayer gathers its input in each pass, since it saves only its own tokens, and its gradient once."""
    gathers = 6 * LAYERS * STREAM * element // 2 + 2 * STREAM
    scales = MICROBATCHES * 4 * LAYERS * 4 * bool(precision)  # The backward pass reuses the input's.
    assert on_two_ranks(layout(tp=2, sp=True), precision) == {
        ("tp", "reduce_scatter"): MICROBATCHES * (4 * LAYERS + 2) * STREAM // 2,
        ("tp", "all_gather"): MICROBATCHES * (gathers // 2 + 3 * TOKENS * 4),
        ("tp", "all_reduce"): 4 * GAINS + scales,
    }


@pytest.mark.parametrize(("virtual", "boundaries"), [(1, 1), (2, 3)])
def test_a_pipeline_sends_activations_and_their_gradients_once(virtual, boundaries):
    assert on_two_ranks(layout(pp=2, virtual=virtual)) == {("pp", "send"): MICROBATCHES * boundaries * STREAM}


def test_context_parallelism_trades_qkv_and_the_context_once_each_way():
    held = (2 + 1) * STREAM // 2  # Q, K and V are twice as wide as the stream here, and a rank has half the tokens.
    assert on_two_ranks(layout(cp=2)) == {
        ("cp", "all_to_all"): MICROBATCHES * LAYERS * 2 * held // 2,
        ("data", "all_reduce"): 4 * PARAMETERS,
    }


def events_of_a_step(*flags):
    """Letters in the order of events: G for a GEMM, S for a bucket's sync, W for a wait on gathered weights."""
    run, events = engines.build(MODEL, "--global-batch-size 8", *flags), []
    engines.step(run)

    def spy(owner, name, letter):
        real = getattr(owner, name)
        setattr(owner, name, lambda *args: (events.append(letter), real(*args))[1])

    spy(run.engine.runtime.kernels, "gemm", "G")
    spy(run.engine.grid.data, "reduce_scatter", "S")
    for bucket in run.engine.optimizer.buckets:
        for work in bucket.weights._arrival._works:
            bucket.weights._arrival._works = [Announced(work, events)]
    engines.step(run, apply=False)
    return "".join(events), len(run.engine.optimizer.buckets)


class Announced:
    def __init__(self, work, events):
        self.wait = lambda: (events.append("W"), work.wait())


@pytest.mark.slow
@pytest.mark.parametrize(("ranks", "flags"), [(2, layout(sharded=True)), (4, layout(pp=2, virtual=2, sharded=True))])
def test_buckets_sync_during_backward_and_arrive_during_forward(ranks, flags):
    for events, buckets in run_ranks(ranks, events_of_a_step, flags):
        assert events.count("S") == events.count("W") == buckets > 8
        # Only the last matrix, the gains and the embedding have to wait for the end, or be there at the start.
        assert events[events.rindex("G") :].count("S") <= 3
        assert events[: events.index("G")].count("W") <= 3
