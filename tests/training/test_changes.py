"""What a resume changes is listed, and is a boundary for the spike guard and for rollbacks."""

import contextlib
import random
import shutil

import numpy as np
import pytest
import torch.distributed as dist

from megafp8.checkpoint.folder import saved_steps, step_folder
from megafp8.config.config import sections
from megafp8.config.flags import flag_fields
from megafp8.data.indexed import writing
from megafp8.errors import RunFailed, UserError
from megafp8.formats.detect import open_checkpoint
from megafp8.tokenizer.train import train_sentencepiece
from megafp8.training.changes import reaches
from tests.checkpoint.models import flip_byte
from tests.ranks import run_ranks
from tests.runs import rows, train
from tests.training.faults import TINY, events, nan_gradient, resumable, train_with
from tests.training.guards.test_spikes import RUN

ROLLBACK = "--spike-action rollback --save-interval 2"


def listed(folder):
    return [change for row in rows(folder / "metrics", "event") for change in row.get("changes", ())]


def test_only_real_flags_have_a_reach():
    assert set(reaches()) == {field.name for section in sections().values() for field in flag_fields(section)}


def test_every_changed_flag_is_in_the_summary_and_the_metrics(corpus, tmp_path, capsys):
    flags = TINY, corpus, *resumable(tmp_path), "--exit-interval 1"
    train(*flags)
    train(*flags)
    assert listed(tmp_path) == [] and "changed" not in capsys.readouterr().out.replace(str(tmp_path), "")

    train(*flags, "--hidden-dropout 0.2 --adam-beta2 0.9 --bf16")
    expected = ["--hidden-dropout: 0.0 -> 0.2", "--adam-beta2: 0.999 -> 0.9", "--bf16: off -> on"]
    summary = [line.split(maxsplit=1)[1] for line in capsys.readouterr().out.splitlines() if line[:9] == "  changed"]
    assert sorted(summary) == sorted(listed(tmp_path)) == sorted(expected)
    launches = rows(tmp_path / "metrics", "config")
    assert [(row["iteration"], row["flags"]["adam_beta2"]) for row in launches] == [(0, 0.999), (1, 0.999), (2, 0.9)]


def test_tokens_are_counted_through_a_change_of_length(corpus, tmp_path):
    flags = TINY, corpus, *resumable(tmp_path), "--max-position-embeddings 16 --exit-interval 2"
    train(*flags)
    train(*flags, "--seq-length 8")
    assert [row["consumed_tokens"] for row in rows(tmp_path / "metrics")] == [64, 128, 160, 192]
    assert open_checkpoint(str(tmp_path)).progress.consumed_tokens == 192


def test_a_harder_blend_is_no_spike(corpus, tmp_path):
    with writing(str(tmp_path / "noise"), np.dtype("<u2")) as writer:
        writer.add(np.random.default_rng(0).integers(66, size=20_000), np.full(200, 100), np.arange(1, 201))
    flags = RUN, corpus, *resumable(tmp_path), "--spike-action rollback --save-interval 10"
    train(*flags, "--exit-interval 40")
    train(*flags, "--data-path 1", corpus.split()[1], 9, tmp_path / "noise")
    losses = [row["lm_loss"] for row in rows(tmp_path / "metrics")]
    assert min(losses[40:43]) > losses[39] + 1 and "the training data" in listed(tmp_path)
    assert events(tmp_path, "rollback") == events(tmp_path, "skip") == []
    assert saved_steps(tmp_path) == [0, 10, 20, 30, 40, 50, 60]


def test_data_that_has_only_moved_is_no_boundary(corpus, tmp_path):
    prefix = corpus.split()[1]
    for suffix in (".bin", ".idx"):
        shutil.copy(prefix + suffix, tmp_path / f"moved{suffix}")
    train(TINY, corpus, *resumable(tmp_path), "--exit-interval 2")
    train(TINY, corpus, *resumable(tmp_path), "--data-path", tmp_path / "moved")
    assert "the training data" not in listed(tmp_path) and open_checkpoint(str(tmp_path)).history.boundary is None


@pytest.mark.parametrize(("change", "crosses"), [("--micro-batch-size 1", True), ("--clip-grad 0.5", False)])
def test_no_rollback_crosses_a_change_to_the_updates_even_launches_later(change, crosses, corpus, tmp_path):
    flags = TINY, corpus, *resumable(tmp_path), ROLLBACK, "--train-iters 20"
    train(*flags, "--exit-interval 4")
    train(*flags, change, "--exit-interval 6")

    def spoil_the_steps_since(*_):
        for step in (4, 6):
            flip_byte(step_folder(tmp_path, step) / "rank_00000.safetensors", -5)

    with contextlib.nullcontext() if crosses else pytest.raises(RunFailed, match="since step 4, where a launch"):
        train_with({7: spoil_the_steps_since, (8, 9, 10): nan_gradient}, *flags, change)
    assert ["back to step 2" in reason for _, reason in events(tmp_path, "rollback")] == [True] * crosses


def tokenizer_of(letters, path):
    chance = random.Random(0)
    texts = [" ".join("".join(chance.choices(letters, k=4)) for _ in range(12)) for _ in range(300)]
    path.write_bytes(train_sentencepiece(texts, 400))
    return TINY.replace("--vocab-size 67", ""), "--tokenizer-type SentencePieceTokenizer --tokenizer-model", path


def test_a_retrained_tokenizer_is_refused_and_the_right_one_is_kept(tmp_path):
    model, run = tmp_path / "tokenizer.model", tmp_path / "run"
    flags = *tokenizer_of("abcdefghijklm", model), "--mock-data --keep-checkpoints 1 --save", run, "--load", run
    train(*flags, "--exit-interval 1")
    right = model.read_bytes()
    tokenizer_of("nopqrstuvwxyz", model)
    with pytest.raises(UserError, match=r"another tokenizer than the one that .*iter_0000001 was trained with"):
        train(*flags)
    assert (run / "iter_0000001/tokenizer/tokenizer.model").read_bytes() == right


def train_with_own_copy(folder, *flags):
    with pytest.raises(UserError) as caught:
        train(*flags, "--tokenizer-model", folder / f"{dist.get_rank()}.model")
    return str(caught.value)


@pytest.mark.slow
def test_ranks_with_different_tokenizers_are_refused(tmp_path):
    flags = tokenizer_of("abcdefghijklm", tmp_path / "0.model")
    tokenizer_of("nopqrstuvwxyz", tmp_path / "1.model")
    for message in run_ranks(2, train_with_own_copy, tmp_path, *flags, "--mock-data"):
        assert "not the same on rank 1 as on rank 0" in message
