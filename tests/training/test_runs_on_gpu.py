"""What surrounds the step, on a real card: the commands, fine-tuning, the planner's promise, guards and traces."""

import json
import sys
from pathlib import Path

import pytest
import torch

import megafp8
from megafp8.planner.fit import this_card
from megafp8.planner.plan import make_plan, margin
from megafp8.training.start import settled
from tests.cli.test_eval import TEXTS
from tests.ranks import run_ranks
from tests.runs import (
    EVERYTHING,
    assert_identical,
    config,
    relative_error,
    rows,
    run_command,
    stored_state,
    train,
    words,
)
from tests.sft import test_training as fine_tuning
from tests.test_on_gpu import CARD, CPU, MODELS, PRECISIONS, gradients
from tests.training.faults import TINY, noise, resumable, steps, train_with
from tests.training.guards.test_spikes import ROLLBACK, RUN, passing_over

pytestmark = pytest.mark.gpu

DEVICE = "cuda"
SHARED_CARD = f"{CARD} --distributed-backend gloo"


def command(*flags):
    done = run_command(words(Path(sys.executable), "-m megafp8", *flags))
    assert done.returncode == 0, done.stderr
    return done.stdout


def test_train_starts_its_ranks_and_eval_and_generate_agree_with_the_cpu(corpus, tmp_path):
    run, text = tmp_path / "run", tmp_path / "text.jsonl"
    command("train --nproc 2", MODELS["llama"], corpus, PRECISIONS["tensorwise"], SHARED_CARD, "--save", run)
    text.write_text("".join(f"{json.dumps({'text': each})}\n" for each in TEXTS))
    ours, theirs = (json.loads(command("eval", run, "--json --input", text, "--device", d)) for d in (DEVICE, "cpu"))
    assert ours["tokens"] == theirs["tokens"]
    assert ours["lm_loss"] == pytest.approx(theirs["lm_loss"], rel=0.01)  # The card computes in BF16.
    sampled = "generate", run, "--prompt 5 --max-new-tokens 8 --device", DEVICE
    assert command(*sampled) == command(*sampled)


def test_fine_tuning_with_frozen_layers_is_as_exact_as_the_cpu_s(tmp_path, monkeypatch):
    """Packed conversations give attention many short documents, and most tokens have no loss."""
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "cache"))
    flags = *fine_tuning.flags(tmp_path), r"--freeze embedding layers\.0\. --train-iters 1 --clip-grad 0"
    for name, own in {"exact": CPU, "cpu": f"{CPU} --bf16", "card": f"{CARD} --bf16"}.items():
        train(*flags, own, "--save", tmp_path / name)
    exact = gradients(tmp_path / "exact")
    ours, theirs = (relative_error(gradients(tmp_path / name), exact) for name in ("card", "cpu"))
    assert ours < 2 * theirs


@pytest.mark.parametrize(
    "saving",
    [
        "--recompute-granularity full",
        "--recompute-granularity selective --recompute-modules core_attn mlp layernorm",
        "--fp8-weight-cache",
    ],
)
def test_recomputing_and_caching_change_no_bit(saving, corpus, tmp_path):
    flags = MODELS["gpt"], corpus, CARD, PRECISIONS["tensorwise"], "--no-fp8-activations --deterministic-mode"
    for name, own in ("plain", ""), ("saving", saving):
        train(*flags, "--attention-dropout 0.1 --train-iters 2", own, "--save", tmp_path / name)
    assert_identical(stored_state(tmp_path / "saving"), stored_state(tmp_path / "plain"))


def test_a_torch_optimizer_of_an_extension_moves_the_weights_as_on_the_cpu(corpus, tmp_path):
    extension = megafp8.Extension(optimizer=lambda parameter: megafp8.Rule(torch.optim.SGD, momentum=0.9))
    train(MODELS["llama"], corpus, CPU, "--train-iters 1 --save", tmp_path / "start")
    flags = MODELS["llama"], corpus, "--train-iters 2 --lr 0.1 --pretrained-checkpoint", tmp_path / "start"
    start, moves = stored_state(tmp_path / "start", moments=False), {}
    for name, own in {"cpu": CPU, "card": CARD, "offloaded": f"{CARD} {EVERYTHING}"}.items():
        megafp8.train(config(*flags, own, "--save", tmp_path / name), extension)
        moves[name] = {key: x - start[key] for key, x in stored_state(tmp_path / name, moments=False).items()}
    bound = 1e-2 if torch.backends.cuda.matmul.allow_tf32 else 1e-4  # NVIDIA's containers turn TF32 on.
    assert relative_error(moves["card"], moves["cpu"]) < bound
    assert relative_error(moves["offloaded"], moves["cpu"]) < bound


WIDE = "--hidden-size 1024 --ffn-hidden-size 4096 --num-attention-heads 8 --seq-length 1024 --mock-data"


@pytest.mark.parametrize("flags", ["", "--fp8-param-gather", EVERYTHING, "--num-experts 4 --fp8-format e4m3"])
def test_the_allocator_s_peak_is_within_the_plan(flags):
    """The margin's share for CUDA's context is left out, since the allocator does not see that memory."""
    settings = config(MODELS["llama"], WIDE, PRECISIONS["tensorwise"], CARD, flags, "--train-iters 2")
    [measured] = [row for row in megafp8.train(settings).metrics if row["kind"] == "memory"]
    plan = make_plan(settled(settings, None)[0].replace(world_size=1), this_card())
    planned, allowed = plan.largest_rank.memory.peak_bytes, margin(plan.config, plan.largest_rank.memory)
    assert 0.9 * planned < measured["peak_bytes"] < planned + allowed.kernels + allowed.allocator


def test_a_run_that_is_out_of_memory_says_what_to_change(capsys):
    torch.cuda.empty_cache()
    allowed = torch.cuda.memory_reserved() + 2**30
    torch.cuda.set_per_process_memory_fraction(allowed / this_card().memory_bytes)
    try:
        with pytest.raises(torch.OutOfMemoryError, match="ran out of GPU memory"):
            train(MODELS["llama"], WIDE, CARD, "--bf16 --micro-batch-size 64 --global-batch-size 64")
    finally:
        torch.cuda.set_per_process_memory_fraction(1.0)
    assert "The plan for this run" in capsys.readouterr().err


def test_a_rollback_ends_as_a_run_that_never_met_the_fault(corpus, tmp_path):
    flags = f"{CARD} --bf16 --deterministic-mode --train-iters 42"
    train_with({(32, 33, 34): noise}, RUN, corpus, flags, ROLLBACK, "--async-save", *resumable(tmp_path))
    assert steps(tmp_path, "rollback") == [34]
    assert_identical(stored_state(tmp_path), passing_over(range(31, 39), corpus, tmp_path, flags))


def keep_the_card_busy(engine, microbatches):
    torch.cuda._sleep(4 * 10**8)  # Clock cycles: about 0.2 s, which the host does not wait for.


def test_events_name_the_rank_whose_card_is_slow(corpus, tmp_path):
    faults = {range(10, 51, 10): keep_the_card_busy}
    run_ranks(2, train_with, faults, TINY, corpus, SHARED_CARD, "--train-iters 51", *resumable(tmp_path))
    (warning,) = (row["reason"] for row in rows(tmp_path / "metrics", "warning"))
    assert warning.startswith("rank 1 (on ") and "is slow" in warning


def test_a_trace_has_our_kernels_and_tensorboard_the_allocator_s_figures(corpus, tmp_path):
    traced = "--profile --profile-step-start 1 --profile-step-end 2 --log-memory-to-tensorboard --tensorboard-dir"
    train(MODELS["gpt"], corpus, CARD, "--bf16", traced, tmp_path)
    assert b"mem-max-allocated-bytes" in b"".join(path.read_bytes() for path in tmp_path.glob("events.*"))
    events = json.loads((tmp_path / "trace_step2_rank0.json").read_text())["traceEvents"]
    kernels = [event["name"] for event in events if event.get("cat") == "kernel"]
    if not kernels:
        pytest.skip("the profiler cannot see this card's kernels")
    assert any("megafp8" in name for name in kernels)
