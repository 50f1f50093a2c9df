"""What the GPU's benchmarks count and report, so that their first run on a card can be believed."""

import os
import re
import sys
import time
from types import SimpleNamespace

import pytest
import torch

from benchmarks import gpu_check, gpu_timing, roofline, steppers
from benchmarks.gpu_check import Row, Stage
from megafp8.config.presets import PRESETS
from megafp8.errors import UserError
from megafp8.hardware import GPUS
from tests.kernels.harness import OPERATIONS

CPU = torch.device("cpu")
SMALL = f"""{steppers.LLAMA} --num-layers 2 --hidden-size 64 --ffn-hidden-size 96 --num-attention-heads 4
    --vocab-size 128 --seq-length 32 --micro-batch-size 2 --global-batch-size 4"""


def test_both_trainers_take_the_same_steps():
    config = steppers.settings(f"{SMALL} --lr 1e-2 --adam-eps 1e-5", CPU)
    ours, theirs = steppers.our_step(config, CPU), steppers.transformers_step(config, CPU, compiled=False)
    assert [ours() for _ in range(3)] == pytest.approx([theirs() for _ in range(3)], rel=1e-5)


def test_a_layer_s_count_is_that_of_its_formulas_and_a_step_is_linear_in_it():
    flags, gpu, tokens = f"{SMALL} --bf16 --global-batch-size 2 --num-layers 3", GPUS["h100"], 64
    layer, seconds = roofline.estimate(flags, gpu, microbatches=4)
    launches, _, flops, _ = layer["gemm"]
    assert (launches, flops) == (12, 6 * tokens * (4 * 64 * 64 + 3 * 64 * 96))
    # Gate and up in and out, one gradient in, and the activation out.
    assert layer["activation_backward"][1] == 6 * tokens * 96 * 2
    assert layer["qkv_gradient"][:2].tolist() == [1, 6 * tokens * 64 * 2 + 32 * 16 * 4]  # With the table of angles.
    assert "PyTorch" not in layer
    assert seconds == pytest.approx(sum(roofline.step_costs(flags, gpu, 3, 4).values())[3], rel=1e-3)


def test_a_cache_of_some_layers_is_counted_as_the_real_step_has_it():
    flags, gpu = f"{SMALL} --bf16 --fp8-format hybrid --global-batch-size 2 --num-layers 3", GPUS["h100"]
    _, seconds = roofline.estimate(flags, gpu, microbatches=4, cached=2)
    whole = roofline.step_costs(f"{flags} --fp8-weight-cache --fp8-weight-cache-layers 2", gpu, 3, 4)
    assert seconds == pytest.approx(sum(whole.values())[3], rel=1e-3)


@pytest.mark.parametrize(("recipe", "launches", "gigabytes"), [("tensorwise", 44, 10.0), ("blockwise", 44, 11.5)])
def test_a_7b_layer_stays_within_its_launches_and_bytes(recipe, launches, gigabytes):
    flags = f"{PRESETS['llama2-7b']} {roofline.LEAN} {roofline.RECIPES[f'FP8 {recipe}']} --seq-length 1024"
    layer, _ = roofline.estimate(f"{flags} --micro-batch-size 8", GPUS["h100"], microbatches=64, cached=32)
    counted, moved, *_ = sum(layer.values())
    assert counted <= launches and moved <= gigabytes * 1e9


@pytest.mark.slow
def test_every_kernel_is_timed_under_the_name_of_its_source(capsys):
    gpu_timing.time_kernels(CPU)
    out = capsys.readouterr().out
    assert [name for name in OPERATIONS if f"RESULT {name} (native)" not in out] == []


def test_a_timed_step_names_its_kernels_and_refuses_to_run_without_them(capsys, monkeypatch):
    gpu_timing.time_step("7B", "FP8", "", CPU)
    assert "1 layers cached, kernels: native, products: native, attention: native" in capsys.readouterr().out
    monkeypatch.setitem(sys.modules, "megafp8.kernels._native", None)
    with pytest.raises(UserError, match="the extension was not built"):
        gpu_timing.time_step("7B", "FP8", "", CPU)


def test_every_file_with_a_test_for_a_gpu_is_in_a_stage():
    words = {word for phase in gpu_check.phases("cuda") for stage in phase for word in stage.commands[0]}
    files = {path.relative_to(gpu_check.ROOT): path.read_text() for path in gpu_check.ROOT.glob("tests/**/test_*.py")}
    marked = [
        path for path, text in files.items() if re.search(r"pytest\.mark\.gpu|\bON_GP[U]\b|\bNEEDS_GP[U]\b", text)
    ]
    assert len(marked) > 10
    assert [path for path in marked if words.isdisjoint(map(str, [path, *path.parents]))] == []


def test_stages_can_be_chosen_by_a_word_and_keep_their_order(capsys, monkeypatch):
    monkeypatch.setattr(sys, "argv", ["gpu_check", "--list", "--only", "muon", "7B FP8", "doctor"])
    gpu_check.main()
    assert capsys.readouterr().out.splitlines() == ["doctor", "time: 7B FP8", "tests: muon"]


@pytest.mark.parametrize(("model", "trainer"), [("MoE", "FP8"), ("MoE", "BF16"), ("1.5B", "Muon")])
def test_the_steps_of_experts_and_of_muon_are_timed(model, trainer, capsys):
    gpu_timing.time_step(model, trainer, "", CPU)
    assert re.search(rf"RESULT {model} {trainer}: [\d,]+ tokens/s", capsys.readouterr().out)


def outcome(logs, *scripts, seconds=60):
    stage = Stage("a: b", [[sys.executable, "-S", "-c", script] for script in scripts], seconds)
    return gpu_check.run_stage(stage, time.monotonic() + 60, logs)


def test_a_stage_that_fails_keeps_its_figures_and_names_its_error(tmp_path):
    rows = outcome(tmp_path, "print('RESULT ceiling: copy: 3 GB/s'); 1 / 0", "print('RESULT later: 4')")
    failure = "exit status 1; ZeroDivisionError: division by zero; see a-b.log"
    assert rows == [Row("ceiling: copy", "ok", "3 GB/s"), Row("a: b", "FAILED", failure)]


def test_tests_that_all_skip_are_not_reported_as_passed(tmp_path):
    assert outcome(tmp_path, "print('9 skipped, 2 deselected in 0.1s')")[0].status == "skipped"
    assert outcome(tmp_path, "print('1 passed, 9 skipped in 0.1s')")[0].status == "ok"


@pytest.mark.slow
def test_a_stage_that_hangs_is_ended_with_its_children(tmp_path):
    os.mkfifo(pipe := tmp_path / "pipe")
    reader = os.open(pipe, os.O_RDONLY | os.O_NONBLOCK)
    [row] = outcome(
        tmp_path, f"import os, time; held = open({str(pipe)!r}, 'w'); os.fork(); time.sleep(600)", seconds=1
    )
    assert row.status == "FAILED" and "ran out of time" in row.text
    os.set_blocking(reader, True)
    assert os.read(reader, 1) == b""  # Only once no process holds the other end.
    os.close(reader)


OVERRUNNING_TESTS = """
import pathlib, time

def test_that_fails():
    assert 1 + 1 == 3, "the evidence"

def test_that_hangs():
    pathlib.Path(__file__).with_name("hanging").touch()
    time.sleep(600)
"""


@pytest.mark.slow
def test_a_stage_that_overruns_keeps_its_tracebacks_and_names_its_tests(tmp_path, monkeypatch):
    (tmp_path / "test_slow.py").write_text(OVERRUNNING_TESTS)
    clock = SimpleNamespace(monotonic=lambda: 100 * (tmp_path / "hanging").exists())  # Time runs out once it hangs.
    monkeypatch.setattr(gpu_check, "time", clock)
    monkeypatch.setattr(gpu_check, "GRACE_SECONDS", 60)
    command = [*gpu_check.PYTEST, "-m", "", "--rootdir", str(tmp_path), "-c", os.devnull, str(tmp_path)]
    [row] = gpu_check.run_stage(Stage("tests", [command], 50), 50, tmp_path)
    assert row.text == "ran out of time; 1 failed; test_that_fails failed; it was in test_that_hangs; see tests.log"
    assert "AssertionError: the evidence" in (tmp_path / "tests.log").read_text()


def test_nothing_runs_after_a_failed_build_and_the_table_is_left(tmp_path):
    build, later = (Stage(name, [[sys.executable, "-S", "-c", "1 / 0"]], 60) for name in ("build", "later"))
    rows = gpu_check.run_phases([[build], [later]], time.monotonic() + 60, tmp_path, "title")
    assert [row.name for row in rows] == ["build"] and "build  FAILED" in (tmp_path / "table.txt").read_text()


@pytest.mark.parametrize(
    ("probe", "reason"),
    [
        (["/nonexistent/compute-sanitizer"], "cannot run"),
        ([sys.executable, "-c", "exit('========= Error: Device not supported')"], "Error: Device not supported"),
    ],
)
def test_a_sanitizer_that_cannot_run_is_skipped_with_the_reason(tmp_path, probe, reason):
    failing = [[sys.executable, "-S", "-c", "1 / 0"]]
    [row] = gpu_check.run_stage(Stage("memcheck", failing, 60, probe=probe), time.monotonic() + 60, tmp_path)
    assert row.status == "skipped" and reason in row.text
    works = Stage("memcheck", failing, 60, probe=[sys.executable, "-S", "-c", ""])
    assert gpu_check.run_stage(works, time.monotonic() + 60, tmp_path)[0].status == "FAILED"


def test_a_missing_tool_is_a_row_like_any_other(tmp_path):
    [row] = gpu_check.run_stage(Stage("tool", [[str(tmp_path / "absent")]], 60), time.monotonic() + 60, tmp_path)
    assert row.status == "FAILED" and "cannot run" in row.text


def test_ratios_are_given_only_for_steps_that_ran():
    rows = [Row("7B FP8", "ok", "24,150 tokens/s, micro-batch 8"), Row("7B BF16", "ok", "16,100 tokens/s")]
    added = gpu_check.with_goals([*rows, Row("time: 1.5B FP8", "FAILED", "exit status 1")])[3:]
    assert [(row.name, row.text[:4]) for row in added] == [("7B FP8 / goal", "105%"), ("7B FP8 / 7B BF16", "1.50")]
