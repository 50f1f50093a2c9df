"""Callbacks, and the result of `train`."""

import json

import pytest
import torch

import megafp8
import megafp8.cli
from megafp8.checkpoint.folder import saved_steps
from tests.ranks import run_ranks
from tests.runs import config, rows, words
from tests.training.faults import TINY, events, injected, nan_gradient, resumable

RUN = f"{TINY} --mock-data"


def train(callback, *flags):
    return megafp8.train(config(RUN, *flags), megafp8.Extension(callbacks=[callback]))


class Recorder(megafp8.Callback):
    def __init__(self):
        self.calls = []
        for hook in "on_start", "before_step", "before_update", "after_step", "after_evaluation", "on_end":
            setattr(self, hook, lambda run, hook=hook: self.calls.append((hook, run.iteration, dict(run.metrics))))


def test_the_hooks_come_in_order_with_the_rows_of_the_metrics(tmp_path):
    flags = "--train-iters 4 --eval-iters 1 --eval-interval 4 --iterations-to-skip 2", *resumable(tmp_path)
    with injected({3: nan_gradient}):
        result = train(recorder := Recorder(), *flags)
    assert [f"{hook} {step}" for hook, step, _ in recorder.calls] == [
        *("on_start 0", "before_step 1", "before_update 1", "after_step 1", "before_step 3", "after_step 3"),
        *("before_step 4", "before_update 4", "after_step 4", *["after_evaluation 4"] * 3, "on_end 4"),
    ]
    seen = {(hook, step): row for hook, step, row in recorder.calls}
    assert seen["on_start", 0] == {} and seen["after_step", 1] == rows(tmp_path / "metrics")[0]
    assert seen["before_update", 1].items() < seen["after_step", 1].items()
    assert seen["after_evaluation", 4] == rows(tmp_path / "metrics", "test")[0]
    assert result.metrics == list(map(json.loads, (tmp_path / "metrics").read_text().splitlines()))
    assert (result.iteration, result.checkpoint) == (4, tmp_path / "iter_0000004")


@pytest.mark.slow
def test_the_result_of_a_run_that_saves_nothing_or_has_nothing_to_do(tmp_path):
    result = megafp8.train(config(RUN))
    assert (result.iteration, result.checkpoint, result.metrics[1]["kind"]) == (4, None, "train")
    megafp8.train(config(RUN, *resumable(tmp_path)))
    for marker in "DONE", "STOP":
        (tmp_path / marker).touch()
        result = megafp8.train(config(RUN, *resumable(tmp_path)))
        assert (result.iteration, result.checkpoint, result.metrics) == (4, tmp_path / "iter_0000004", [])


class AsksFromOneRank(megafp8.Callback):
    def before_update(self, run):
        if (run.rank, run.iteration) == (0, 1):
            run.save()

    def after_step(self, run):
        if (run.rank, run.iteration) == (run.world_size - 1, 3):
            run.stop()


def asks(*flags):
    return train(AsksFromOneRank(), *flags).iteration


@pytest.mark.slow
def test_one_ranks_request_holds_for_all_at_that_very_step(tmp_path):
    assert run_ranks(2, asks, "--train-iters 9", *resumable(tmp_path)) == [3, 3]
    assert events(tmp_path, "save") == [(1, "a callback"), (3, "a callback")] and saved_steps(tmp_path) == [1, 3]
    assert events(tmp_path, "stop") == [(3, "a callback")] and not (tmp_path / "DONE").exists()
    with pytest.raises(ValueError, match="Give --save"):
        asks()


class Steps(megafp8.Callback):
    def __init__(self):
        self.seen = []

    def after_step(self, run):
        self.seen.append(run.iteration)

    def state_dict(self):
        return {"seen": self.seen}

    def load_state_dict(self, state):
        self.seen = state["seen"]


@pytest.mark.slow
def test_state_is_saved_as_it_was_and_goes_back_with_a_rollback(tmp_path):
    flags = "--train-iters 12 --save-interval 2 --async-save --spike-action rollback", *resumable(tmp_path)
    train(Steps(), *flags, "--exit-interval 3")
    with injected({(4, 5, 6): nan_gradient}):
        train(steps := Steps(), *flags)
    assert events(tmp_path, "rollback")[0][0] == 6 and steps.seen == [1, 2, 11, 12]
    assert json.loads((tmp_path / "iter_0000002/manifest.json").read_text())["progress"]["extras"]["callbacks"] == {
        "Steps": {"seen": [1, 2]}
    }


class KeepsTensors(Steps):
    def after_step(self, run):
        self.seen.append(torch.ones(1))


def test_state_that_is_not_json_is_refused_at_the_start_and_later_costs_no_checkpoint(tmp_path, capsys):
    callback = KeepsTensors()
    assert train(callback, "--save", tmp_path).checkpoint
    assert "state_dict of the callback KeepsTensors is not JSON" in capsys.readouterr().err
    with pytest.raises(ValueError, match="tolist"):
        train(callback)


class Stops(megafp8.Callback):
    def __init__(self, hook):
        setattr(self, hook, lambda run: run.stop())


def test_a_stop_at_the_start_takes_no_step_and_one_at_the_end_cuts_nothing_short(tmp_path):
    assert train(Stops("on_start"), *resumable(tmp_path)).iteration == 0
    result = train(Stops("after_evaluation"), "--eval-iters 1 --eval-interval 4", *resumable(tmp_path))
    assert [row["kind"] for row in result.metrics[-2:]] == ["valid", "test"] and (tmp_path / "DONE").exists()


class LogsATensor(megafp8.Callback):
    def after_step(self, run):
        run.log(value=torch.ones(1))


LOGS_A_TENSOR = megafp8.Extension(callbacks=[LogsATensor()])


def test_a_mistake_in_mid_run_is_printed_by_whichever_rank_meets_it(capsys, monkeypatch):
    monkeypatch.setenv("LOCAL_RANK", "1")
    with pytest.raises(SystemExit, match="2"):
        megafp8.cli.main(words("pretrain", RUN, "--extension tests.extension.test_callbacks:LOGS_A_TENSOR"))
    assert "error: What a callback gave run.log() is not JSON" in capsys.readouterr().err
