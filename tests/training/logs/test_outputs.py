"""What a run tells people: the summary, the log, the metrics file, TensorBoard, W&B and traces."""

import contextlib
import io
import json
import math
import re
import sys
from types import SimpleNamespace
from unittest.mock import Mock, create_autospec

import pytest

from megafp8.errors import UserError
from megafp8.model.outline import flops_per_token
from megafp8.training.logs.metrics import Metrics
from megafp8.training.logs.pace import duration_text
from tests.ranks import run_ranks
from tests.runs import GPT, LLAMA, config, layout, rows, stored_state, train
from tests.training.faults import TINY, nan_gradient, resumable, train_with

RUN = f"{GPT} --train-iters 6 --log-interval 3 --lr-warmup-iters 2 --eval-interval 4 --eval-iters 1"


def printed(*flags):
    with contextlib.redirect_stdout(io.StringIO()) as output:
        train(*flags)
    return output.getvalue()


def log_lines(text):
    """Each of Megatron's lines as a dictionary of its numbers."""
    lines = [line for line in text.splitlines() if "consumed samples" in line]
    return [{name: float(value) for name, value in re.findall(r"\| ([^|]+): +([^ ]+) (?=\|)", line)} for line in lines]


@pytest.fixture(scope="module")
def finished(corpus, tmp_path_factory):
    """One run's folder and output."""
    folder = tmp_path_factory.mktemp("finished")
    extras = "--log-params-norm --log-num-zeros-in-grad --log-throughput --peak-tflops 1e-6 --tensorboard-dir"
    return folder, printed(RUN, corpus, *resumable(folder), extras, folder / "board")


@pytest.mark.slow
def test_the_first_rank_gives_the_summary_and_the_last_the_log(corpus, tmp_path):
    first, last = run_ranks(2, printed, LLAMA, corpus, layout(pp=2), "--bf16 --fp8-format hybrid --save", tmp_path)
    count = sum(tensor.numel() for tensor in stored_state(tmp_path, moments=False).values())
    summary = dict(line.split(maxsplit=1) for line in first.splitlines()[1:])
    assert summary["model"].startswith(f"{count:,} parameters: 2 layers, hidden 32, 4 heads (2 K/V)")
    assert summary["layout"].startswith("2 x cpu: TP 1, CP 1, PP 2, DP 1")
    assert summary["precision"].startswith("BF16; FP8 GEMMs in 2 layers (hybrid, tensorwise, emulated)")
    assert "native" in summary["kernels"] and "corpus_text_document" in summary["data"]
    assert summary["run"] == "4 steps of 4 x 16 tokens; random weights, seed 1234"
    assert len(first.splitlines()) <= 12 and not log_lines(first) and log_lines(last) and "layout" not in last


def test_what_does_not_train_is_not_counted_among_the_zero_gradients(corpus):
    """With a tied embedding, every weight of a dense model has a gradient. So do experts that take every token."""
    experts = "--num-experts 2 --moe-router-enable-expert-bias --moe-router-score-function sigmoid"
    flags = f"--train-iters 1 --disable-bias-linear --log-num-zeros-in-grad --freeze layers.0.q.weight {experts}"
    assert log_lines(printed(TINY, corpus, flags))[0]["num zeros"] == 0


def test_json_gets_null_for_what_is_not_finite_also_in_a_list():
    metrics = Metrics(config(TINY), active=False, keep_rows=True)
    metrics.row("callback", 1, sizes=[1.0, math.nan, {"deep": math.inf}])
    assert metrics.rows[0]["sizes"] == [1.0, None, {"deep": None}]


def test_the_log_lines_have_the_form_of_megatrons_own(golden, corpus):
    def form(line):  # Every column keeps its width, apart from the time's.
        return re.sub(r"\d", " ", re.sub(r"\(ms\): [\d.]+", "", line))

    theirs = (golden / "ckpt/gpt/finetune.log").read_text().splitlines()
    ours = [line for line in printed(RUN, corpus, "--train-iters 7").splitlines() if "consumed samples" in line]
    assert len(ours) == 3 and {form(line) for line in ours} == {form(theirs[0])}


def test_the_log_gives_means_over_its_interval_and_the_next_rate(finished):
    folder, output = finished
    steps, lines = rows(folder / "metrics"), log_lines(output)
    assert [line["consumed samples"] for line in lines] == [4, 12, 24]
    for line, interval in zip(lines, (steps[:1], steps[1:3], steps[3:]), strict=True):
        assert line["lm loss"] == pytest.approx(sum(row["lm_loss"] for row in interval) / len(interval), rel=1e-6)
        assert line["grad norm"] == round(interval[-1]["grad_norm"], 3)
    assert [line["learning rate"] for line in lines[:2]] == pytest.approx([steps[i]["learning_rate"] for i in (1, 3)])
    squares = sum(float(tensor.square().sum()) for tensor in stored_state(folder, moments=False).values())
    assert lines[-1]["params norm"] == pytest.approx(math.sqrt(squares), abs=1e-3)
    (periodic, last), (test,) = (rows(folder / "metrics", kind) for kind in ("valid", "test"))
    for where, row in {"4": periodic, "6 on validation set": last, "6 on test set": test}.items():
        numbers = f"lm loss value: {row['lm_loss']:.6E} | lm loss PPL: {math.exp(row['lm_loss']):.6E}"
        assert f"\n validation loss at iteration {where} | {numbers} | \n" in output
    assert re.search(r"\n progress: 100.0% \| tokens/s: \d+ \| MFU: [\d.]+% \| time remaining: 0:00:00 \|\n", output)


def test_the_log_counts_skipped_steps_and_leaves_them_out_of_the_mean(corpus, tmp_path, capsys):
    train_with({5: nan_gradient}, RUN, corpus, *resumable(tmp_path))
    line, steps = log_lines(capsys.readouterr().out)[-1], rows(tmp_path / "metrics")
    assert line["number of skipped iterations"] == 1 and "NaN" not in (tmp_path / "metrics").read_text()
    assert line["lm loss"] == pytest.approx((steps[3]["lm_loss"] + steps[5]["lm_loss"]) / 2, rel=1e-6)


def test_mfu_rests_on_megatrons_count_of_operations():
    """In closed form for GPT-3, with causal attention at half."""
    sizes = "--num-layers 96 --hidden-size 12288 --num-attention-heads 96 --ffn-hidden-size 49152 --seq-length 2048"
    layers, hidden, length, vocabulary = 96, 12288, 2048, 51200
    expected = 72 * layers * hidden**2 * (1 + length / (12 * hidden) + vocabulary / (12 * layers * hidden))
    assert flops_per_token(config(GPT, sizes).replace(vocabulary=vocabulary)) == pytest.approx(expected)


def test_durations():
    assert [duration_text(seconds) for seconds in (59.6, 3 * 86400 + 3725)] == ["0:01:00", "3d 1:02:05"]


def test_a_terminal_gets_a_bar_under_unbroken_log_lines(corpus, monkeypatch):
    terminal = io.StringIO()
    terminal.isatty = lambda: True
    monkeypatch.setenv("TERM", "xterm")
    with contextlib.redirect_stdout(terminal):
        train(RUN, corpus)
    assert "6/6" in terminal.getvalue() and "0:00:00 left" in terminal.getvalue()
    assert [line["number of nan iterations"] for line in log_lines(terminal.getvalue())] == [0, 0, 0]


def test_the_metrics_file_has_the_documented_fields(finished):
    fields = {
        "train": "lm_loss grad_norm learning_rate consumed_samples consumed_tokens step_seconds tokens_per_second",
        "config": "flags",
        "valid": "lm_loss sources",
        "test": "lm_loss sources",
        "memory": "peak_bytes parameter_bytes gradient_bytes optimizer_bytes activation_bytes host_bytes",
        "event": "event reason",
    }
    path = finished[0] / "metrics"
    for kind, names in fields.items():
        assert {frozenset(row) for row in rows(path, kind)} == {frozenset({"kind", "iteration", *names.split()})}
    assert [row["learning_rate"] for row in rows(path)] == pytest.approx([0, 1.5e-3, 3e-3, 2.25e-3, 1.5e-3, 0.75e-3])
    assert [row["tokens_per_second"] * row["step_seconds"] for row in rows(path)] == pytest.approx([64] * 6)
    assert "\x1b" not in finished[1]


def test_a_row_that_a_kill_cut_short_does_not_spoil_the_next(corpus, tmp_path):
    (tmp_path / "metrics").write_text('{"kind": "tr')
    train(TINY, corpus, "--metrics-file", tmp_path / "metrics")
    assert json.loads((tmp_path / "metrics").read_text().splitlines()[1])["kind"] == "config"


@pytest.mark.parametrize("flag", ["--metrics-file", "--tensorboard-dir"])
def test_an_output_that_cannot_be_opened_is_refused(flag, corpus, tmp_path):
    (tmp_path / "file").touch()
    with pytest.raises(UserError, match=r"Cannot write to .*file"):
        train(TINY, corpus, flag, tmp_path / "file" / "inside")


def test_a_full_disk_under_the_metrics_file_costs_one_warning(corpus, tmp_path, capsys):
    train(TINY, corpus, "--metrics-file /dev/full --save", tmp_path)
    assert capsys.readouterr().err.count("Cannot write to --metrics-file") == 1 and (tmp_path / "DONE").exists()


def test_tensorboard_has_megatrons_tags(finished):
    accumulator = pytest.importorskip("tensorboard.backend.event_processing.event_accumulator")
    board = accumulator.EventAccumulator(str(finished[0] / "board")).Reload()
    tags = {"lm loss", "learning-rate", "grad-norm", "batch-size", "loss-scale", "lm loss validation", "params-norm"}
    assert tags | {f"{tag} vs samples" for tag in tags} <= set(board.Tags()["scalars"])
    steps = rows(finished[0] / "metrics")
    assert [event.value for event in board.Scalars("lm loss")] == pytest.approx([row["lm_loss"] for row in steps])
    assert [event.step for event in board.Scalars("grad-norm vs samples")] == [4, 8, 12, 16, 20, 24]


@pytest.mark.slow
def test_wandb_gets_the_same_series_in_one_run_across_restarts(corpus, tmp_path, monkeypatch):
    """Against a stand-in with the library's own signatures."""
    monkeypatch.setenv("WANDB_MODE", "offline")
    monkeypatch.setenv("WANDB_ERROR_REPORTING", "false")
    wandb = pytest.importorskip("wandb")
    run = create_autospec(wandb.Run, instance=True, id="abc")
    monkeypatch.setattr(wandb, "init", create_autospec(wandb.init, return_value=run))
    for _ in range(2):
        train(TINY, corpus, *resumable(tmp_path), "--exit-interval 2 --wandb-project p --wandb-exp-name n")
    first, second = (call.kwargs for call in wandb.init.call_args_list)
    assert (first["project"], first["name"], first["id"], second["id"]) == ("p", "n", None, "abc")
    assert first["config"]["hidden_size"] == 32 and run.finish.call_count == 2
    logged = [(call.args[0]["iteration"], call.args[0]["lm loss"]) for call in run.log.call_args_list]
    assert logged == [(row["iteration"], row["lm_loss"]) for row in rows(tmp_path / "metrics")]

    for other_job in ("--save", tmp_path / "branch"), ("--save", tmp_path, "--skip-train --eval-iters 1"):
        train(TINY, corpus, "--load", tmp_path, *other_job, "--wandb-project p")
        assert wandb.init.call_args.kwargs["id"] is None


def test_wandb_that_does_not_start_is_refused_at_first_and_stops_no_restart(tmp_path, monkeypatch, capsys):
    away = SimpleNamespace(Error=TimeoutError, init=Mock(side_effect=TimeoutError("No answer.")))
    monkeypatch.setitem(sys.modules, "wandb", away)
    settings = config(TINY, "--wandb-project p --wandb-save-dir", tmp_path)
    with pytest.raises(UserError, match="wandb login"):
        Metrics(settings, active=True)
    metrics = Metrics(settings, active=True, wandb_id="abc")
    assert metrics.wandb_id == "abc" and not metrics.draws and "goes on without it" in capsys.readouterr().err


def test_wandb_must_be_installed_to_be_asked_for(corpus, monkeypatch):
    monkeypatch.setitem(sys.modules, "wandb", None)
    with pytest.raises(UserError, match=r"megafp8\[wandb\]"):
        train(TINY, corpus, "--wandb-project p")


def test_a_trace_covers_the_chosen_steps(corpus, tmp_path):
    train(TINY, corpus, "--profile --profile-step-start 1 --profile-step-end 3 --profile-dir", tmp_path)
    names = {event["name"] for event in json.loads((tmp_path / "trace_step2_rank0.json").read_text())["traceEvents"]}
    assert {name for name in names if name.startswith("step ")} == {"step 2", "step 3"}
    assert any(name.startswith("aten::") for name in names)
