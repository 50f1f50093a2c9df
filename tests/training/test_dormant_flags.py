"""Older releases took the flags of features that they lacked, and kept no record of them. Their runs must go on."""

import pytest

from megafp8.errors import UserError
from tests.runs import LLAMA, assert_identical, stored_state, train

DORMANT = """--muon-momentum 0.5 --yarn-beta-fast 16 --mscale 0.7 --moe-router-topk 8 --expert-tensor-parallel-size 2
    --recompute-modules moe"""


def test_a_relaunch_goes_on_exactly_though_its_checkpoint_has_no_record_of_them(corpus, tmp_path, capsys):
    train(LLAMA, corpus, "--exit-interval 1 --save", tmp_path / "first")
    flags = LLAMA, corpus, "--use-checkpoint-args --no-load-optim --load", tmp_path / "first", "--save"
    train(*flags, tmp_path / "whole")
    train(*flags, tmp_path / "run", "--exit-interval 2")
    capsys.readouterr()
    for _ in range(2):
        train(*flags, tmp_path / "run", "--exit-interval 1", DORMANT)
    changed = [line.split()[1] for line in capsys.readouterr().out.splitlines() if line.startswith("  changed")]
    assert changed == ["--exit-interval:"]
    assert_identical(stored_state(tmp_path / "run"), stored_state(tmp_path / "whole"))


@pytest.mark.parametrize(
    ("feature", "flag"),
    [("--num-experts 4", "--moe-aux-loss-coeff 0.1"), ("--position-embedding-type yarn", "--mscale 0.7")],
)
def test_they_count_where_the_first_weights_turn_their_feature_on(feature, flag, corpus, tmp_path):
    train(LLAMA, corpus, feature, "--train-iters 1 --save", tmp_path / "first")
    flags = LLAMA, corpus, "--use-checkpoint-args --pretrained-checkpoint", tmp_path / "first", "--train-iters 1"
    train(*flags, "--save", tmp_path / "run")
    with pytest.raises(UserError, match=f"differs in {flag.split()[0]}"):
        train(*flags, "--save", tmp_path / "run", flag)
