"""What a run starts from. A mistake never means random weights, and damage never passes in silence."""

import shutil
from functools import reduce
from operator import getitem

import pytest
import torch

from megafp8.checkpoint import manifest
from megafp8.checkpoint.folder import TRACKER, saved_steps
from megafp8.errors import DamagedCheckpoint, UserError
from megafp8.parallel.control import Control
from megafp8.planner.fit import Tuning
from megafp8.training.logs.summary import summary
from megafp8.training.run import build_run
from megafp8.training.start import find_origin
from tests import engines
from tests.checkpoint.models import NULL, RUN, edit_json, flip_byte, random_model
from tests.ranks import run_ranks
from tests.runs import LLAMA, assert_identical, config, layout, stored_state, train

SHARD = "rank_00000.safetensors"


@pytest.fixture(scope="module")
def flags(corpus):
    return f"{LLAMA} {corpus} --kernels reference"


@pytest.fixture(scope="module")
def original(flags, tmp_path_factory):
    folder = tmp_path_factory.mktemp("saved")
    train(flags, "--save-interval 2 --save", folder)
    return folder


@pytest.fixture
def saved(original, tmp_path):
    """Steps 2 and 4."""
    return shutil.copytree(original, tmp_path / "saved")


@pytest.mark.parametrize(
    ("words", "message"),
    [
        ("--load {none}", "--load .* does not exist"),
        ("--load {empty} --save {none}", "--load .* holds no checkpoint"),
        ("--load {empty} --save {empty} --finetune", "holds no checkpoint"),
        ("--load {empty} --save {empty} --exit-on-missing-checkpoint", "holds no checkpoint"),
        ("--load {empty} --save {empty} --ckpt-step 2", "--ckpt-step 2"),
        ("--load {empty} --save {empty} --pretrained-checkpoint {none}", "--pretrained-checkpoint .* does not exist"),
        ("--load {saved}/iter_0000004/manifest.json", "is a file"),
        ("--load {saved} --ckpt-step 3", "steps are: 2, 4"),
        ("--load {saved}/iter_0000004 --ckpt-step 2", "is one checkpoint"),
        ("--save {saved}", "would overwrite"),
        ("--load {saved} --save {saved} --finetune", "would overwrite"),
        ("--load {saved} --hidden-size 64", "--hidden-size is 64 in the flags but 32 in the checkpoint"),
        ("--load {saved} --vocab-size 68", "68 tokens, but the checkpoint has only 67"),
        ("--load {saved} --lr 1e-3", "--lr is 0.001 but was 0.003"),
    ],
)
def test_a_mistake_stops_the_run(words, message, flags, saved, tmp_path):
    (tmp_path / "empty").mkdir()
    with pytest.raises(UserError, match=message):
        engines.build(flags, words.format(none=tmp_path / "none", empty=tmp_path / "empty", saved=saved))


@pytest.mark.parametrize(
    ("words", "weights_of", "iteration", "adam_steps"),
    [
        ("--load {none} --save {none}/", None, 0, 0),
        ("--load {saved}", 4, 4, 4),
        ("--load {saved}/iter_0000002", 2, 2, 2),
        ("--load {saved} --ckpt-step 2", 2, 2, 2),
        ("--load {saved} --finetune --lr 1e-3", 4, 0, 0),
        ("--load {saved} --no-load-optim --lr 1e-3", 4, 4, 0),
        ("--load {none} --pretrained-checkpoint {saved}", 4, 0, 0),
        ("--load {saved} --save {saved} --finetune --pretrained-checkpoint {saved}/iter_0000002", 4, 4, 4),
    ],
)
def test_what_each_flag_takes(words, weights_of, iteration, adam_steps, flags, saved, tmp_path):
    run = engines.build(flags, words.format(none=tmp_path / "none", saved=saved))
    assert (run.progress.iteration, run.progress.consumed_samples, run.progress.adam_steps) == (
        iteration,
        4 * iteration,
        adam_steps,
    )
    assert all(
        bucket.held.state["exp_avg_sq"].values.any() == bool(adam_steps) for bucket in run.engine.optimizer.buckets
    )
    if weights_of:
        assert_identical(engines.masters(run), stored_state(saved, weights_of, moments=False))
    else:
        assert run.source.startswith("random weights")


@pytest.mark.parametrize(
    ("side", "lr"), [("--override-opt-param-scheduler", 1e-3), ("--use-checkpoint-opt-param-scheduler", 3e-3)]
)
def test_a_flag_picks_between_two_schedules(side, lr, flags, saved):
    assert engines.build(flags, "--lr 1e-3", side, "--load", saved).schedule.config.lr == lr


def test_the_checkpoint_gives_the_architecture_and_the_tokenizer(corpus, saved, monkeypatch):
    seen, settings = [], config(RUN, corpus, "--hidden-size 64 --rotary-base 500 --load", saved)

    def tuned_for_card(settled):
        seen.append(settled)
        return Tuning(cached_layers=None)

    monkeypatch.setattr("megafp8.training.run.tuned_for_card", tuned_for_card)
    run = build_run(settings, find_origin(settings, Control()), torch.device("cpu"), Control())
    assert [(each.model.hidden_size, each.model.vocabulary, each.model.rotary_base) for each in seen] == [(32, 67, 500)]
    assert run.tokenizer.vocab_size == 67
    assert "--hidden-size 64 gives way to the checkpoint's 32" in run.config.notes


def test_pretrained_weights_need_a_tokenizer_and_are_advised_on_the_recipe(corpus, tmp_path):
    random_model("Llama").save_pretrained(tmp_path)
    flags = RUN, corpus, "--bf16 --fp8-format hybrid --pretrained-checkpoint", tmp_path
    with pytest.raises(UserError, match="has no tokenizer"):
        engines.build(*flags)
    assert "blockwise is the more accurate" in summary(engines.build(*flags, NULL))
    assert "the more accurate" not in summary(engines.build(*flags, NULL, "--fp8-recipe blockwise"))


DAMAGE = {
    "missing": lambda path: path.unlink(),
    "emptied": lambda path: path.write_bytes(b""),
    "cut": lambda path: path.write_bytes(path.read_bytes()[:-1]),
    "altered": lambda path: flip_byte(path, -5),
}


@pytest.mark.parametrize("damage", DAMAGE)
@pytest.mark.parametrize("name", [SHARD, manifest.NAME])
def test_damage_is_named_and_the_checkpoint_before_is_taken(name, damage, flags, saved, capsys):
    DAMAGE[damage](saved / "iter_0000004" / name)
    run = engines.build(flags, "--load", saved)
    assert f"iter_0000004/{name}" in (warning := capsys.readouterr().err) and "Falling back" in warning
    assert run.progress.iteration == 2
    assert_identical(engines.masters(run), stored_state(saved, 2, moments=False))
    with pytest.raises(DamagedCheckpoint, match=f"iter_0000004/{name}"):
        engines.build(flags, "--ckpt-step 4 --load", saved)
    DAMAGE[damage](saved / "iter_0000002" / name)
    with pytest.raises(DamagedCheckpoint, match="no whole checkpoint"):
        engines.build(flags, "--load", saved, "--save", saved)


def resumed_step(*flags):
    return engines.build(*flags).progress.iteration


def test_all_ranks_fall_back_when_one_meets_the_damage(flags, saved):
    flip_byte(saved / "iter_0000004" / SHARD, -5)
    assert run_ranks(2, resumed_step, flags, layout(pp=2), "--load", saved) == [2, 2]


def test_a_run_that_fell_back_replaces_the_damaged_step_exactly(flags, saved, original):
    flip_byte(saved / "iter_0000004" / SHARD, -5)
    train(flags, "--load", saved, "--save", saved)
    assert saved_steps(saved) == [2, 4]
    assert_identical(stored_state(saved), stored_state(original))


@pytest.mark.parametrize(
    ("content", "step"),
    [(b"2\r\n", 2), (b"\xef\xbb\xbf 0000002 \n", 2), ("2\r\n".encode("utf-16"), 2), (b"", 4), (None, 4), (b"6", 4)],
)
def test_the_tracker_as_people_leave_it(content, step, flags, saved):
    (saved / TRACKER).unlink() if content is None else (saved / TRACKER).write_bytes(content)
    assert resumed_step(flags, "--load", saved) == step


def test_a_tracker_that_names_no_step_is_not_guessed_at(flags, saved):
    (saved / TRACKER).write_text("step two")
    with pytest.raises(UserError, match="should hold a step number"):
        resumed_step(flags, "--load", saved)


def test_a_tracker_that_names_a_removed_step_is_named_with_the_steps_that_are_there(flags, saved):
    (saved / TRACKER).write_text("1")
    with pytest.raises(UserError, match=f"{TRACKER} names step 1, which is not in that folder. Its steps are: 2, 4"):
        train(flags, "--load", saved)


def test_a_newer_format_stops_the_run_instead_of_falling_back(flags, saved):
    edit_json(saved / "iter_0000004" / manifest.NAME, version=manifest.VERSION + 1)
    with pytest.raises(UserError, match=r"format version 3, .* Upgrade"):
        resumed_step(flags, "--load", saved)


def signed_again(folder, edit):
    content = manifest.read(folder)
    edit(content)
    (folder / manifest.NAME).write_bytes(manifest.encode(content))


@pytest.mark.parametrize(
    "keys", ["", "model", "history", "progress", "progress extras", "progress extras schedule config"]
)
def test_a_field_of_a_later_release_is_named(keys, flags, saved):
    signed_again(saved / "iter_0000004", lambda content: reduce(getitem, keys.split(), content).update(novelty=1))
    with pytest.raises(UserError, match="has the field 'novelty', which this megafp8 does not know"):
        resumed_step(flags, "--load", saved)


@pytest.mark.parametrize(
    ("keys", "change", "message"),
    [
        ("tensors", lambda tensors: tensors.pop("exp_avg/layers.0.q.weight"), "has no exp_avg/layers.0.q.weight"),
        ("progress extras spikes", lambda spikes: spikes.update(streak="3"), "its streak is '3'"),
        ("progress extras data train", lambda state: state["sources"].clear(), "a phase does not fit its sources"),
        ("files", lambda files: files.update({"../notes.txt": 4}), "lists the file '../notes.txt'"),
    ],
)
def test_a_manifest_that_passes_its_checksum_is_still_checked(keys, change, message, flags, saved):
    signed_again(saved / "iter_0000004", lambda content: change(reduce(getitem, keys.split(), content)))
    with pytest.raises(UserError, match=message):
        resumed_step(flags, "--load", saved / "iter_0000004")


def test_a_version_that_is_no_number_is_damage(flags, saved):
    edit_json(saved / "iter_0000004" / manifest.NAME, version=True)
    assert resumed_step(flags, "--load", saved) == 2
