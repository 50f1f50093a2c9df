"""The audit and `--bf16-layers` on a card: FP8 tensor cores in place of the CPU's emulation."""

import pytest

from tests import engines
from tests.checkpoint.models import save
from tests.cli import test_audit
from tests.fp8.test_audit_in_training import AUDIT, DELAYED, FP8
from tests.runs import EVERYTHING, assert_identical, rows, stored_state, train
from tests.test_on_gpu import CARD, CPU, MODELS

pytestmark = pytest.mark.gpu

SOME = "--bf16-layers 0.qkv 0.down 1.attention_out 1.up"  # Each sublayer has one layer of each kind.


def checkpoint(folder, corpus, plant=lambda weights: None):
    """From a seed alone, each kind of device draws its own weights."""
    run = engines.build(MODELS["llama"], corpus)
    weights = engines.masters(run)
    plant(weights)
    engines.set_weights(run, weights)
    save(run, folder)
    return folder


@pytest.mark.parametrize("flags", [f"{DELAYED} --fp8-weight-cache", "--fp8-recipe blockwise", EVERYTHING])
def test_a_run_finds_the_cpus_errors_and_changes_no_bit(flags, corpus, tmp_path):
    weights = checkpoint(tmp_path / "start", corpus)

    def run(name, *more):
        outputs = "--save", tmp_path / name, "--metrics-file", tmp_path / f"{name}.jsonl"
        start = "--train-iters 2 --lr 1e-5 --deterministic-mode --pretrained-checkpoint", weights
        train(MODELS["llama"], corpus, FP8, SOME, flags, *start, *outputs, *more)
        return rows(tmp_path / f"{name}.jsonl", "fp8_audit")

    (on_card,), (on_cpu,) = run("audited", CARD, AUDIT, 2), run("cpu", CPU, AUDIT, 2)
    run("plain", CARD)
    assert_identical(stored_state(tmp_path / "audited"), stored_state(tmp_path / "plain"))
    # The devices' roundings are different ones of the same size.
    assert on_card["errors"] == pytest.approx(on_cpu["errors"], rel=0.25) and abs(on_card["loss_gap"]) < 0.02


def test_the_command_names_a_planted_outlier(corpus, tmp_path):
    sick = checkpoint(tmp_path, corpus, test_audit.after_a_norm)
    found = test_audit.audited(sick, "--data-path", corpus.split()[1], *CARD.split()[:2])
    assert found["blamed"] == ["layers.1.mlp_in"] and found["advice"][-1] == "layers.1.mlp_in"
    assert found["advised"]["error"] < 0.5 * found["error"]
