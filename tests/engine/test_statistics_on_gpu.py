"""The statistics by layer and the z-loss on a GPU, held to the same runs on the CPU's plain PyTorch definitions."""

import pytest

from tests.runs import EVERYTHING, assert_identical, rows, stored_state, train
from tests.test_on_gpu import CARD, CPU, PRECISIONS, start  # noqa: F401 (a fixture)

pytestmark = pytest.mark.gpu

FLAGS = "--train-iters 2 --lr 1e-3 --z-loss-coeff 1e-2 --deterministic-mode"
WATCHED = "--layer-stats-interval 2 --metrics-file"
# FP8 rounds differently on the two. A maximum is one value, and a share may be a handful of them.
MAXIMUM, SHARE = dict(rel=0.25), dict(rel=0.5, abs=5e-4)
TOLERANCES = dict(amax=MAXIMUM, activation_amax=MAXIMUM, scale=MAXIMUM, underflow=SHARE, saturated=SHARE)


@pytest.mark.parametrize(
    "flags", [f"{PRECISIONS['delayed']} {EVERYTHING}", PRECISIONS["blockwise"]], ids=["delayed", "blockwise"]
)
def test_the_figures_are_the_cpu_s_and_change_no_bit(flags, start, tmp_path):  # noqa: F811
    flags = start("llama"), FLAGS, flags
    train(*flags, CPU, WATCHED, tmp_path / "cpu")
    train(*flags, CARD, WATCHED, tmp_path / "card", "--save", tmp_path / "watched")
    train(*flags, CARD, "--save", tmp_path / "plain")
    assert_identical(stored_state(tmp_path / "watched"), stored_state(tmp_path / "plain"))

    def pairs(kind):
        return zip(rows(tmp_path / "card", kind), rows(tmp_path / "cpu", kind), strict=True)

    for ours, theirs in pairs("train"):
        assert ours["output_z_loss"] == pytest.approx(theirs["output_z_loss"], rel=0.01)
    assert len(list(pairs("layer_stats"))) == 4 and len(list(pairs("fp8"))) == 2 * 12
    for ours, theirs in (*pairs("layer_stats"), *pairs("fp8")):
        assert ours.keys() == theirs.keys()
        for name in theirs.keys() - {"kind", "layer", "tensor"}:
            tolerance = TOLERANCES.get(name, dict(rel=0.05))
            assert ours[name] == pytest.approx(theirs[name], **tolerance), f"{name} of {theirs}"
