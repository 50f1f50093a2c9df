"""Megatron's mixtures of experts: its logits, curves, auxiliary losses and biases come out again, at any layout."""

import numpy as np
import pytest
import torch

import megafp8
from megafp8.formats.detect import open_checkpoint
from tests.formats.megatron.test_golden import assert_close, expected, flags
from tests.ranks import run_ranks
from tests.runs import layout, rows, stored_state, train

CASES = "mixtral", "qwen3", "deepseek", "qwen2", "deepseek_distopt"
ALONE = "--expert-model-parallel-size 1"
# For two ranks. Either way each microbatch is one that a single process takes.
SPLIT_DATA = layout(ep=2, sharded=True), "--use-megatron-fsdp"
ONE_DATA_RANK = layout(tp=2, sp=True, ep=2, etp=1), layout(pp=2), layout(tp=2, sp=True), layout(cp=2, ep=2)


def curves(golden, case):
    found = expected(golden, f"{case}/torch_dist")
    found |= found.get("variants", {})
    return {name: each for name, each in found.items() if isinstance(each, dict) and "steps" in each}


def another_layout(case, name, curve, number):
    """For two ranks, or None for one process. Only layouts at which Megatron would give the same values."""
    depends_on_dp = case == "qwen3"  # `global_aux_loss` does.
    if curve.get("world_size") == 2:
        return f"{ALONE} {layout(sharded=True, ep=1 if 'ep2' in name else 2)}" if depends_on_dp else None
    if name in ("capacity_probs", "sinkhorn"):  # Each acts on the tokens that a rank holds.
        return layout(ep=2)
    choices = ONE_DATA_RANK if depends_on_dp else (*SPLIT_DATA, *ONE_DATA_RANK)
    return choices[(number + CASES.index(case)) % len(choices)]


def train_all(golden, case, folder, runs):
    for label, (curve, arrangement) in runs.items():
        own = [f"{golden}/{word}" if word.startswith("ckpt/") else word for word in curve["extra_argv"]]
        outputs = "--metrics-file", folder / f"{label}.jsonl", "--no-save-optim --save", folder / label
        train(*flags(golden, f"{case}/torch_dist", folder), *own, arrangement, *outputs)


def gaps(folder, label, curve):
    """The largest of each quantity. Megatron prints a `load_balancing_loss` of 0 where there is no such loss."""
    metrics, found = folder / f"{label}.jsonl", {}
    for kind, ours in ("steps", rows(metrics)), ("evals", rows(metrics, "valid") + rows(metrics, "test")):
        assert [row["iteration"] for row in ours] == [row["iteration"] for row in curve[kind]]
        for field in (key for key, value in curve[kind][0].items() if key.endswith(("loss", "norm")) and value):
            errors = [our[field] - their[field] for our, their in zip(ours, curve[kind], strict=True)]
            if (label, kind) == ("capacity_probs", "evals"):
                # Each later one has samples that begin by repeating a token, whose weights then tie at an expert's
                # capacity. Megatron leaves open which of them is dropped, and rounding decides it here.
                errors = errors[:1]
            found[f"{kind}/{field}"] = np.abs(errors).max()
    for key, bias in curve.get("final_expert_bias", {}).items():
        ours = stored_state(folder / label)[key.removeprefix("decoder.").replace("mlp.", "")]
        found[key] = np.abs(ours.numpy() - bias).max()
    return found


@pytest.mark.slow
@pytest.mark.parametrize("own", [True, False], ids=["own layout", "another"])
@pytest.mark.parametrize("case", CASES)
def test_every_curve(case, own, golden, tmp_path):
    alone, paired = {}, {}
    for number, (name, curve) in enumerate(curves(golden, case).items()):
        if own:
            (paired if curve.get("world_size") == 2 else alone)[name] = curve, ""
        elif arrangement := another_layout(case, name, curve, number):
            paired[name] = curve, arrangement
        else:
            alone[name] = curve, ALONE
    train_all(golden, case, tmp_path, alone)
    if paired:
        run_ranks(2, train_all, golden, case, tmp_path, paired)
    found = {
        f"{name}: {what}": gap
        for name, (curve, _) in (alone | paired).items()
        for what, gap in gaps(tmp_path, name, curve).items()
    }
    worst = max(found, key=found.get)
    print(f"{case}, {len(alone | paired)} curves: largest error {found[worst]:.1e}, in {worst}")
    assert {what: gap for what, gap in found.items() if not gap < 1e-4} == {}


@pytest.mark.parametrize(
    "name",
    [
        *(f"{case}/torch_dist" for case in CASES),
        *(f"{case}/hf" for case in CASES[:4]),
        *(f"{case}/torch_dist_ep2" for case in CASES[:3]),
    ],
)
def test_logits(name, golden):
    path = golden / "ckpt" / name
    arrays = np.load(path.with_name("logits_ep2.npz" if name.endswith("ep2") else "logits.npz"))
    assert_close(name, megafp8.load_model(path)(torch.tensor(arrays["input_ids"])), arrays["logits"])
    assert open_checkpoint(str(path)).notes == ()
