"""Megatron's curves under `--optimizer muon` come out again at every layout, and its state is read and written."""

import pytest

from megafp8.formats.detect import open_checkpoint
from megafp8.formats.megatron import reader
from tests import engines
from tests.checkpoint.models import refusal
from tests.formats.megatron.test_golden import expected, flags
from tests.formats.megatron.test_megatron_export import common_state, exported
from tests.ranks import run_ranks
from tests.runs import LLAMA, layout, rows, train

SAVED = "llama_muon/torch_dist"
LAYOUTS = {
    "TP": layout(tp=2),
    "PP": layout(pp=2),
    "distributed optimizer": layout(sharded=True),
    "full sharding": "--use-megatron-fsdp",
}


def curves(golden, with_tp):
    found = expected(golden, SAVED)
    return {"finetune": found["finetune_tp2" if with_tp else "finetune"], "resume": found["resume"]} | found["variants"]


def train_all(golden, folder, arrangement, wanted):
    for name, curve in wanted.items():
        own = [f"{golden}/{word}" if word.startswith("ckpt/") else word for word in curve["extra_argv"]]
        train(*flags(golden, SAVED, folder), *own, arrangement, "--metrics-file", folder / name)


@pytest.mark.slow
@pytest.mark.parametrize("name", LAYOUTS)
def test_losses_norms_and_evaluations_of_every_variant(name, golden, tmp_path):
    wanted = curves(golden, with_tp=name == "TP")
    run_ranks(2, train_all, golden, tmp_path, LAYOUTS[name], wanted)
    assert len(wanted) == 6
    for variant, theirs in wanted.items():
        steps, evaluations = (
            rows(tmp_path / variant),
            rows(tmp_path / variant, "valid") + rows(tmp_path / variant, "test"),
        )
        errors = [
            abs(our_row[field] - their_row[field])
            for our_row, their_row in zip(steps + evaluations, theirs["steps"] + theirs["evals"], strict=True)
            for field in their_row.keys() & {"iteration", "lm_loss", "grad_norm"}
        ]
        print(f"{name}, {variant}: largest error {max(errors):.1e}")
        assert all(error < (5e-3 if variant == "default_bf16" else 1e-4) for error in errors), variant


def test_the_chain_of_optimizers_is_written_as_the_golden_s(golden, tmp_path, capsys, monkeypatch):
    seen, saved_progress = [], reader.saved_progress  # Torch cannot load the golden's without Megatron's classes.
    monkeypatch.setattr(reader, "saved_progress", lambda *read: seen.append(read[2]) or saved_progress(*read))
    printed, _ = exported(capsys, golden / "ckpt" / SAVED, tmp_path / "out")
    assert "--optimizer muon --adam-beta2 0.95 --muon-fp32-matmul-prec high" in " ".join(printed)
    ours, theirs = common_state(tmp_path / "out")["optimizer"], seen[-1]["optimizer"]
    assert ours.keys() == theirs.keys() and ours[0] == theirs[0]
    assert ours[1].keys() == theirs[1].keys() and ours[1]["state"]["common_step"] == 4
    for our_group, their_group in zip(ours[1]["param_groups"], theirs[1]["param_groups"], strict=True):
        shared = our_group.keys() - {"bias_correction", "step"}
        assert {key: our_group[key] for key in shared} == {key: their_group[key] for key in shared}


def test_adam_goes_on_from_it_without_the_state_and_says_so(golden, tmp_path):
    run = engines.build(*flags(golden, SAVED, tmp_path), "--optimizer adam")
    assert (run.progress.iteration, run.progress.adam_steps) == (4, 0)
    assert any("state was not restored (it is Muon's" in note for note in run.config.notes)


def test_the_state_is_written_for_the_plain_optimizer_only(corpus, tmp_path, capsys):
    train(LLAMA, corpus, "--bf16 --optimizer dist_muon --save", tmp_path / "run")
    printed, notes = exported(capsys, tmp_path / "run", tmp_path / "out")
    assert "--use-distributed-optimizer" not in printed and "written for a run without it" in notes
    assert open_checkpoint(str(tmp_path / "out")).has_masters
    asked = "convert", tmp_path / "run", tmp_path / "other", "--to megatron --use-distributed-optimizer"
    assert "Muon's state cannot be written for --use-distributed-optimizer" in refusal(capsys, *asked)
