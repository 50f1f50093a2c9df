"""A run that the first release (fd02ce1) began goes on along its own curve. Never write `first_release/` again."""

import shutil
from pathlib import Path

import pytest

from tests.runs import layout, rows, train

SAVED = Path(__file__).parent / "first_release"
# It is step 3 of this run, with hidden dropout, on four ranks: PP 2, and DP 2 with the distributed optimizer.
FLAGS = """--num-layers 2 --hidden-size 16 --ffn-hidden-size 24 --num-attention-heads 2 --seq-length 16 --seed 1234
    --micro-batch-size 1 --global-batch-size 4 --train-iters 6 --lr 1e-2 --lr-warmup-iters 1 --init-method-std 0.1
    --attention-dropout 0 --mock-data --tokenizer-type NullTokenizer --vocab-size 37 --eval-iters 1 --eval-interval 2
    --spike-action skip --device cpu"""
# What that release logged after step 3, in a run that it did not stop.
LOSSES = {
    "train": [3.4453216, 3.4234184, 3.2806185],
    "valid": [3.3576937, 3.3765951, 3.2880624],
    "test": [3.1890793],
}
NORMS = [1.226444, 1.1112986, 1.1460729]


@pytest.mark.parametrize(("ranks", "split"), [(1, ""), (4, layout(pp=2, sharded=True))], ids=["alone", "as saved"])
def test_it_resumes_in_its_own_folder(ranks, split, tmp_path):
    """Within FP32's rounding, which depends on the layout and the CPU."""
    folder = shutil.copytree(SAVED, tmp_path / "run")
    train(FLAGS, split, "--load", folder, "--save", folder, "--metrics-file", tmp_path / "metrics", ranks=ranks)
    for kind, expected in LOSSES.items():
        assert [row["lm_loss"] for row in rows(tmp_path / "metrics", kind)] == pytest.approx(expected, rel=1e-6)
    assert [row["grad_norm"] for row in rows(tmp_path / "metrics")] == pytest.approx(NORMS, rel=1e-5)
    assert (folder / "iter_0000006/manifest.json").exists()
