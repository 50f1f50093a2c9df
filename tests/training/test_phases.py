"""--phase-transition-iterations. Each phase must read what a new run of its length would, as in Megatron."""

import json
import shutil

import pytest

import megafp8
from megafp8.checkpoint.folder import saved_steps
from megafp8.cli import main
from megafp8.errors import RunFailed, UserError
from tests.data.corpora import open_streams, read, write_dataset
from tests.runs import assert_identical, config, rows, stored_state, train, words
from tests.training.faults import TINY, events, nan_gradient, noise, resumable, steps, train_with

RUN = f"{TINY} --train-iters 12 --phase-transition-iterations 8,3"


@pytest.fixture(scope="module")
def blends(tmp_path_factory):
    """Small enough that each phase takes several epochs, so that its order depends on its length."""
    folder = tmp_path_factory.mktemp("phases")
    a, b = (
        write_dataset(folder / name, [[token * stride % 66 for token in range(first, 20)] for first in range(12)])
        for name, stride in (("a", 1), ("b", 5))
    )
    return [f"--split 1 --data-path {blend}" for blend in (a, f"1 {a} 3 {b}", b)]


def launch(*flags, faults=None):
    """The tokens of each step that it takes."""
    seen = {}

    def note(step):
        return lambda _, batches: seen.update({step: [row.tolist() for batch in batches for row in batch.tokens]})

    train_with({step: note(step) for step in range(1, 13)} | (faults or {}), *flags)
    return seen


def printed(capsys, *flags):
    capsys.readouterr()
    main(words("samples", *flags))
    return [json.loads(line)["tokens"][:-1] for line in capsys.readouterr().out.splitlines()]


def test_each_phase_stops_and_reads_what_a_new_run_of_its_length_would(blends, tmp_path, capsys):
    everything = []
    for blend, first, last in zip(blends, (1, 4, 9), (3, 8, 12), strict=True):
        assert not (tmp_path / "DONE").exists()
        seen = launch(RUN, blend, *resumable(tmp_path))
        assert f"of 3: steps {first} to {last}\n" in capsys.readouterr().out
        assert list(seen) == [*range(first, last + 1)]
        assert list(seen.values()) == list(launch(TINY, blend, "--train-iters", len(seen)).values())
        everything += [row for batch in seen.values() for row in batch]
    assert events(tmp_path, "stop") == [(step, "--phase-transition-iterations") for step in (3, 8)]
    assert saved_steps(tmp_path) == [3, 8, 12] and (tmp_path / "DONE").exists()
    assert steps(tmp_path, "change") == [3, 8]
    assert printed(capsys, RUN, blends[2], *resumable(tmp_path), "--count 48") == everything


def test_the_same_command_goes_through_all_phases_and_stops_inside_them_change_no_bit(blends, tmp_path, capsys):
    flags, whole, broken = (RUN, blends[1], "--hidden-dropout 0.1"), tmp_path / "whole", tmp_path / "broken"
    foretold, seen = printed(capsys, *flags, "--count 48"), {}
    for _ in range(3):
        seen |= launch(*flags, "--save", whole)
    assert [row for batch in seen.values() for row in batch] == foretold
    assert "was read in the last phase too" in capsys.readouterr().out
    while not (broken / "DONE").exists():
        train(*flags, *resumable(broken), "--exit-interval 2")
    assert saved_steps(broken) == [2, 3, 4, 6, 8, 10, 12] and steps(broken, "change") == [3, 8]
    assert_identical(stored_state(broken), stored_state(whole))


@pytest.mark.parametrize("later", ["", "--phase-transition-iterations 1,4", "--phase-transition-iterations 3,50"])
def test_only_a_launch_at_a_transition_restarts_the_data(later, blends, tmp_path):
    """Whatever the flag says afterwards of steps that have passed."""
    for folder in "kept", "edited":
        for _ in range(2):
            train(RUN, blends[1], *resumable(tmp_path / folder), "--exit-interval 5")
    kept = launch(RUN, blends[1], *resumable(tmp_path / "kept"))
    edited = launch(TINY, "--train-iters 12", later, blends[1], *resumable(tmp_path / "edited"))
    assert list(kept) == [6, 7, 8] and list(edited) == [*range(6, 13)] and kept.items() <= edited.items()


def test_a_checkpoint_without_a_record_of_its_data_goes_on_inside_its_phase(blends):
    """As one of Megatron's. Its loader skips (step - last transition) x batch samples of the phase's data."""
    flags = words(blends[1], "--global-batch-size 4")
    stream = open_streams(*flags, "--train-samples", 48, "--phase-transition-iterations", "3, 8", consumed=20).train
    assert read(stream, 20, 12) == read(open_streams(*flags, "--train-samples", 20).train, 8, 12)
    with pytest.raises(UserError, match="Sample 11 is of a phase that another program ran"):
        stream.sample(11)


def test_a_transition_at_the_end_counts_once_the_run_is_extended(blends, tmp_path):
    flags = TINY, blends[0], *resumable(tmp_path), "--phase-transition-iterations 0,4"
    first = launch(*flags)
    assert (tmp_path / "DONE").exists() and events(tmp_path, "stop") == []
    assert list(launch(*flags, "--train-iters 8").values()) == list(first.values())


def test_a_step_that_is_not_finite_does_not_carry_a_run_past_its_phase(blends, tmp_path):
    assert list(launch(RUN, blends[0], *resumable(tmp_path), faults={3: nan_gradient})) == [1, 2]
    assert saved_steps(tmp_path) == [3]
    with pytest.raises(RunFailed, match="not finite in 2 steps"):
        launch(RUN, blends[0], *resumable(tmp_path), faults={(7, 8): nan_gradient})
    assert saved_steps(tmp_path) == [3]


def test_a_rollback_stays_within_its_phase_and_harder_data_is_no_spike(corpus, blends, tmp_path):
    run = f"{TINY} --micro-batch-size 4 --lr 2e-2 --train-iters 90 --phase-transition-iterations 42"
    guarded, reference = ("--spike-action rollback", *resumable(tmp_path / "run")), resumable(tmp_path / "reference")
    train_with({(38, 39, 40): noise}, run, corpus, *guarded)
    assert "passing over steps 37 to 42" in events(tmp_path / "run", "rollback")[0][1]
    assert saved_steps(tmp_path / "run")[-1] == 42
    train_with({(80, 81, 82): noise}, run, blends[2], *guarded)
    assert steps(tmp_path / "run", "rollback") == [40, 82]
    assert "back to step 42, and passing over steps 78 to 90" in events(tmp_path / "run", "rollback")[1][1]
    for blend in corpus, blends[2]:
        train(run, blend, *reference, "--iterations-to-skip", *range(37, 43), *range(78, 91))
    assert_identical(stored_state(tmp_path / "run"), stored_state(tmp_path / "reference"))


def test_validation_goes_on_across_phases(corpus, tmp_path):
    flags = TINY, corpus, "--lr 0 --eval-iters 1 --eval-interval 1"
    train(*flags, "--metrics-file", tmp_path / "plain")
    for _ in range(2):
        train(*flags, *resumable(tmp_path), "--phase-transition-iterations 2")
    assert rows(tmp_path / "metrics", "valid") == rows(tmp_path / "plain", "valid")


@pytest.mark.slow
def test_a_phase_may_run_at_another_layout(blends, tmp_path):
    train(RUN, blends[0], *resumable(tmp_path / "alone"))
    shutil.copytree(tmp_path / "alone", tmp_path / "split")
    train(RUN, blends[1], *resumable(tmp_path / "alone"))
    train(RUN, blends[1], *resumable(tmp_path / "split"), ranks=2)
    alone, split = ([row["lm_loss"] for row in rows(tmp_path / name / "metrics")] for name in ("alone", "split"))
    assert len(alone) == 8 and split == pytest.approx(alone, rel=1e-5)


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        ("--rampup-batch-size 2 2 8", "one global batch size throughout. Drop it, or --rampup-batch-size"),
        ("--step-batch-size-schedule 0:2 64:4", "Drop it, or --step-batch-size-schedule"),
        ("--phase-transition-iterations 3,,x", "must be steps with commas"),
        ("--sft", "does not work with --sft"),
        ("--dataloader-type cyclic", "does not work with --dataloader-type cyclic"),
    ],
)
def test_what_cannot_work_is_refused(flags, message, blends):
    with pytest.raises(UserError, match=message):
        train(RUN, blends[0], flags)


def test_another_batch_size_and_an_extensions_dataset_are_refused(blends, tmp_path):
    train(RUN, blends[0], *resumable(tmp_path))
    with pytest.raises(UserError, match="has taken 12 samples in 3 steps"):
        train(RUN, blends[0], *resumable(tmp_path), "--global-batch-size 2")
    with pytest.raises(UserError, match="an extension's training dataset"):
        megafp8.train(config(RUN), megafp8.Extension(dataset=lambda split: [megafp8.Sample([1, 2, 3])]))
