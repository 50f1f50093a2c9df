"""From Megatron-LM's own checkpoints, at other layouts, its logits and its curves come out again."""

import json

import numpy as np
import pytest
import torch

import megafp8
from megafp8.data.loader import Microbatch
from tests import engines
from tests.checkpoint.models import command, load_with_transformers
from tests.ranks import run_ranks
from tests.runs import layout, rows, train

# They were saved at: gpt/torch_dist PP 2; llama/torch_dist TP 2; both legacy ones TP 2 PP 2; the distopt ones
# at DP 2, but for torch_dist_tp2.
CHECKPOINTS = [f"{model}/{form}" for model in ("gpt", "llama") for form in ("torch_dist", "legacy", "hf")]
CHECKPOINTS.append("llama_bf16_distopt/torch_dist")


def expected(golden, name):
    return json.loads((golden / "ckpt" / name).with_name("expected.json").read_text())


def megatron_logits(golden, name):
    arrays = np.load((golden / "ckpt" / name).with_name("logits.npz"))
    return torch.tensor(arrays["input_ids"]), torch.tensor(arrays["logits"])


def assert_close(what, ours, theirs):
    ours, theirs = (torch.as_tensor(each, dtype=torch.float64) for each in (ours, theirs))
    assert ours.shape == theirs.shape, what
    print(f"{what}: largest error {(error := float((ours - theirs).abs().max())):.1e}")
    assert error < 1e-4, what


def flags(golden, name, tmp_path):
    argv = [f"{golden}/{word}" if word.startswith("data/") else word for word in expected(golden, name)["argv"]]
    return *argv, "--device cpu --no-bias-gelu-fusion --data-cache-path", tmp_path, "--load", golden / "ckpt" / name


@pytest.mark.parametrize("name", CHECKPOINTS)
def test_logits_in_one_process_and_after_export(name, golden, tmp_path):
    tokens, logits = megatron_logits(golden, name)
    assert_close(name, megafp8.load_model(golden / "ckpt" / name)(tokens), logits)
    command("convert", golden / "ckpt" / name, tmp_path, "--to hf")
    assert_close(f"{name}, exported", load_with_transformers(tmp_path)(tokens).logits, logits)


def shares_of_logits(golden, tmp_path):
    shares = []
    for name in CHECKPOINTS:
        words = [word for word in flags(golden, name, tmp_path) if word != "--bf16"]
        run = engines.build(*words, layout(tp=4), "--seq-length 16 --micro-batch-size 2 --finetune --kernels reference")
        (batch, *_), tokens = engines.next_batch(run), megatron_logits(golden, name)[0].numpy()
        shares.append(engines.logits(run, Microbatch(**vars(batch) | {"tokens": tokens})))
    return shares


@pytest.mark.slow
def test_logits_at_tp_4(golden, tmp_path):
    by_rank = run_ranks(4, shares_of_logits, golden, tmp_path)
    for name, shares in zip(CHECKPOINTS, zip(*by_rank, strict=True), strict=True):
        assert_close(name, torch.cat(shares, dim=2), megatron_logits(golden, name)[1])


@pytest.mark.slow
@pytest.mark.parametrize(
    ("name", "mode", "ranks", "arrangement"),
    [
        ("gpt/torch_dist", "resume", 2, layout(tp=2, sp=True)),
        ("gpt/torch_dist", "finetune", 1, ""),
        ("gpt/legacy", "finetune", 3, layout(sharded=True)),
        ("gpt/hf", "finetune", 2, layout(pp=2)),
        ("llama/torch_dist", "resume", 4, layout(pp=2, sharded=True)),
        ("llama/torch_dist", "finetune", 1, ""),
        ("llama/legacy", "finetune", 2, layout(cp=2)),
        ("llama/hf", "finetune", 2, layout(tp=2)),
        ("llama_distopt/torch_dist", "resume", 2, layout(tp=2, sp=True)),
        ("llama_distopt/torch_dist_tp2", "resume_tp2", 4, layout(pp=2, sharded=True)),
        ("llama_distopt/torch_dist_fully_reshardable", "resume_fully_reshardable", 2, layout(pp=2)),
    ],
    ids=lambda value: str(value)[:20],
)
def test_losses_norms_and_evaluations(name, mode, ranks, arrangement, golden, tmp_path):
    metrics, theirs = tmp_path / "metrics", expected(golden, name)[mode]
    train(
        *flags(golden, name, tmp_path),
        arrangement,
        "--finetune" * (mode == "finetune"),
        "--metrics-file",
        metrics,
        ranks=ranks,
    )
    evaluations = rows(metrics, "valid") + rows(metrics, "test")
    for ours, wanted, fields in [(rows(metrics), theirs["steps"], ["grad_norm"]), (evaluations, theirs["evals"], [])]:
        for field in ("iteration", "lm_loss", *fields):
            assert_close(field, [row[field] for row in ours], [row[field] for row in wanted])


def test_a_resume_says_when_the_optimizer_state_is_lost(golden, tmp_path):
    run = engines.build(*flags(golden, "llama/legacy", tmp_path))
    assert (run.progress.iteration, run.progress.consumed_samples, run.progress.adam_steps) == (4, 32, 0)
    assert any("optimizer state was not restored" in note and "saved without it" in note for note in run.config.notes)
