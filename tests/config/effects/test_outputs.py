"""The flags of logging, saving and stopping. Each has a mark: a pattern that it adds to the output, or takes out."""

import re
import sys
from types import SimpleNamespace

import pytest

from tests.config.effects.tables import each_change

pytestmark = pytest.mark.slow

BASE = """train --num-layers 1 --hidden-size 32 --num-attention-heads 4 --seq-length 16 --micro-batch-size 2 --lr 1e-3
    --train-iters 3 --eval-iters 0 --tokenizer-type NullTokenizer --vocab-size 67 --data-path ../a/ids --split 1,1
    --hidden-dropout 0 --attention-dropout 0 --device cpu"""
METRICS, BOARD, WANDB = "--metrics-file metrics", "--tensorboard-dir board", "--wandb-project project"
SAVING, FP8 = "--save run --save-interval 1", f"{METRICS} --fp8-format hybrid"
PROFILE = "--profile-step-start 1 --profile-step-end 2"
TEXT = "--tokenizer-type HuggingFaceTokenizer --tokenizer-model ../bpe --data-cache-path ../cache --seq-length 64"
LOSS = r"lm loss: \S+"
STEP, SAVED, TRACED = r"iteration +\d+/", r"run/iter_\d+/manifest", r'"step \d"'

# For each run: its changes, and their marks.
MARKS = {
    "": {
        "--log-interval 1": STEP,
        "--log-throughput": "throughput per GPU",
        "--peak-tflops 1": "MFU",
        "--log-params-norm": "params norm",
        "--log-num-zeros-in-grad": "num zeros",
        METRICS: '"kind": "train"',
        BOARD: "board/events",
        WANDB: "'project': 'project'",
        "--save run": SAVED,
        "--exit-interval 1": "stop at step 1",
        "--exit-duration-in-mins 1e-9": "not starting|stop at step",
        "--kernels native": "kernels +native",
        "--norm-backend apex --kernels native": "apex needs a GPU",
        "--device cuda": "sees no GPU",
        "--nproc 3 --global-batch-size 4": "times 3 data-parallel ranks",
    },
    METRICS: {"--layer-stats-interval 1": '"kind": "layer'},
    FP8: {"--fp8-stats-interval 1": '"kind": "layer', "--fp8-audit-interval 1": '"kind": "fp8_audit'},
    f"{BOARD} --eval-iters 1": {
        "--tensorboard-log-interval 2": "grad-norm",
        "--log-timers-to-tensorboard": "iteration-time",
        "--log-validation-ppl-to-tensorboard": "validation ppl",
        "--log-world-size-to-tensorboard": "world-size",
        "--no-log-loss-scale-to-tensorboard": "loss-scale",
    },
    f"{BOARD} --num-experts 4": {"--moe-per-layer-logging": r"moe/\w+_layer_0"},
    WANDB: {
        "--wandb-exp-name run": "'name': 'run'",
        "--wandb-entity team": "'entity': 'team'",
        "--wandb-save-dir folder": "'dir': 'folder'",
    },
    PROFILE: {"--profile": TRACED},
    f"{PROFILE} --profile": {
        "--profile-step-start 0": TRACED,
        "--profile-step-end 3": TRACED,
        "--profile-dir traces": "traces/trace_",
        "--pytorch-profiler-collect-shapes": "Input Dims",
        "--pytorch-profiler-collect-callstack": "python_function",
    },
    "--save run": {"--save-interval 1": SAVED, "--no-save-optim": "exp_avg/"},
    SAVING: {"--keep-checkpoints 2": SAVED, "--save-retain-interval 2": SAVED},
    "--save run --load run": {"--exit-on-missing-checkpoint": "error: .* holds no"},
    f"{TEXT} --data-path ../words_text_document --fim-data": {"--fim-rate 1": LOSS},
    f"{TEXT} --data-path ../chats.jsonl --sft --sft-chat-template chatml": {"--sft-chat-template plain": LOSS},
    "--lr 1e30 --clip-grad 0 --train-iters 6": {"--max-non-finite-steps 1": r"not finite in \d+ steps"},
}
CHANGES = {run: ";".join(changes) for run, changes in MARKS.items()}


@pytest.fixture(autouse=True)
def stand_ins(monkeypatch):
    """A machine without a GPU, and a W&B that prints how it was started."""

    def init(config, **settings):
        print(settings)
        return SimpleNamespace(id="id", **dict.fromkeys(("define_metric", "log", "finish"), lambda *_, **__: None))

    monkeypatch.setitem(sys.modules, "wandb", SimpleNamespace(init=init))
    monkeypatch.setattr("torch.cuda.is_available", lambda: False)
    monkeypatch.setattr("torch.cuda.device_count", lambda: 0)


def marks(outcome, pattern):
    """In what the run printed, and in the names and contents of its files."""
    files = (f"{name} {data.decode('latin-1')}" for name, data in outcome.files.items())
    return re.findall(pattern, "\n".join([outcome.printed, *files]))


@each_change(CHANGES)
def test_a_flag_leaves_its_mark(outcome, run, change):
    mark, changed = MARKS[run][change], outcome(BASE, run, change)
    assert changed.status == 0 or re.search(mark, changed.printed.splitlines()[-1]), changed.printed
    assert marks(changed, mark) != marks(outcome(BASE, run), mark)
