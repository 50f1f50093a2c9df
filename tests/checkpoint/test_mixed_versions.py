"""A folder that the first release (fd02ce1) filled goes on under this one, and so does one of format version 2.

Never write `first_release_steps/` or `version_2/` again.
"""

import shutil
from pathlib import Path

import pytest

from megafp8.checkpoint.folder import saved_steps, step_folder
from megafp8.formats.detect import open_checkpoint
from tests.checkpoint.models import flip_byte
from tests.runs import assert_identical, rows, stored_state, train
from tests.training.faults import events, nan_gradient, resumable, train_with

# It holds steps 2, 4 and 6 of this run, in format version 1.
RUN = """--num-layers 1 --hidden-size 8 --ffn-hidden-size 8 --num-attention-heads 1 --seq-length 8 --micro-batch-size 2
    --train-iters 20 --lr 1e-2 --init-method-std 0.1 --attention-dropout 0 --mock-data --tokenizer-type NullTokenizer
    --vocab-size 11 --eval-iters 0 --save-interval 2 --device cpu"""
LOSSES = [2.3432630, 2.0906514, 2.2479431, 2.0998513, 2.1257929, 2.1405742]  # Of steps 5 to 10, as that release logged.


@pytest.fixture
def folder(tmp_path):
    return shutil.copytree(Path(__file__).parent / "first_release_steps", tmp_path / "run")


def test_it_follows_its_curve_and_prunes_steps_of_both_versions(folder):
    train(RUN, *resumable(folder), "--exit-interval 8 --keep-checkpoints 3")
    assert saved_steps(folder) == [4, 6, 8]
    assert open_checkpoint(str(folder)).history.parent == open_checkpoint(str(folder), 6).history.id
    train(RUN, *resumable(folder), "--exit-interval 10 --keep-checkpoints 1")
    assert [path.name for path in folder.glob("iter_*")] == ["iter_0000010"]
    assert [row["lm_loss"] for row in rows(folder / "metrics")] == pytest.approx(LOSSES[2:], rel=1e-6)
    assert rows(folder / "metrics")[-1]["consumed_tokens"] == 10 * 2 * 8


def test_damage_falls_back_from_the_new_version_through_the_old(folder):
    train(RUN, "--save", folder, "--load", folder, "--exit-interval 8")
    for step in (6, 8):
        flip_byte(step_folder(folder, step) / "rank_00000.safetensors", -5)
    train(RUN, *resumable(folder), "--exit-interval 10")
    assert [row["lm_loss"] for row in rows(folder / "metrics")] == pytest.approx(LOSSES, rel=1e-6)


@pytest.mark.parametrize(("spike", "target"), [(7, 4), (9, 6)], ids=["old steps alone", "past a new step"])
def test_it_rolls_back_to_an_old_step(spike, target, folder, tmp_path):
    reference = shutil.copytree(folder, tmp_path / "reference")
    train(RUN, *resumable(reference), "--ckpt-step", target, "--iterations-to-skip", *range(spike - 1, spike + 7))
    train_with({range(spike, spike + 3): nan_gradient}, RUN, *resumable(folder), "--spike-action rollback")
    ((_, reason),) = events(folder, "rollback")
    (aside,) = folder.glob("*.abandoned-*")
    assert f"back to step {target}" in reason and open_checkpoint(str(aside)).progress.iteration == target + 2
    assert_identical(stored_state(folder), stored_state(reference))


def test_a_version_2_checkpoint_knows_the_command_that_began_it(tmp_path, monkeypatch):
    """It is step 8 of this command on the folder above. Step 4 is pruned, so only going on can succeed."""
    monkeypatch.chdir(tmp_path)
    folder = shutil.copytree(Path(__file__).parent / "version_2", Path("run"))
    train(RUN, *resumable(folder), "--ckpt-step 4 --keep-checkpoints 1 --exit-interval 10")
    assert [row["lm_loss"] for row in rows(folder / "metrics")] == pytest.approx(LOSSES[4:], rel=1e-6)
    assert events(folder, "change") == [(8, "--metrics-file: unset -> run/metrics; --exit-interval: 8 -> 10")]
