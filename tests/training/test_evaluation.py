"""Validation by source, on several sets, and on fixed samples."""

import pytest
import torch

import megafp8
from tests import engines
from tests.data.corpora import write_dataset
from tests.runs import GPT, layout, rows, train

RUN = f"{GPT} --train-iters 2 --lr 1e-2 --eval-iters 3 --eod-mask-loss"


@pytest.fixture(scope="module")
def sets(tmp_path_factory):
    """Three datasets of different sizes. A model that has seen the first is better at it."""
    folder = tmp_path_factory.mktemp("sets")
    for name, stride, documents in ("a", 1, 40), ("b", 5, 12), ("c", 7, 6):
        write_dataset(folder / name, [[*(t * stride % 66 for t in range(d, d + 20)), 66] for d in range(documents)])
    return [str(folder / name) for name in "abc"]


def by_hand(checkpoint, microbatches):
    """Each source's mean loss and its count of samples, from whole logits."""
    model, losses, counts = megafp8.load_model(checkpoint), {}, {}
    for batch in microbatches:
        logits = model(torch.from_numpy(batch.tokens)).double()
        each = torch.nn.functional.cross_entropy(logits.mT, torch.from_numpy(batch.labels), reduction="none")
        for row, mask, tokens in zip(each, batch.loss_mask, batch.tokens, strict=True):
            steps = (tokens[1:] - tokens[:-1]) % 66
            source = max("abc", key=lambda name: (steps == {"a": 1, "b": 5, "c": 7}[name]).sum())
            losses.setdefault(source, []).append(row[mask])
            counts[source] = counts.get(source, 0) + 1
    return {source: float(torch.cat(parts).mean()) for source, parts in losses.items()}, counts


@pytest.mark.parametrize(
    ("ranks", "flags"),
    [(1, ""), *(pytest.param(4, each, marks=pytest.mark.slow) for each in (layout(pp=2), layout(tp=2, cp=2, sp=True)))],
)
def test_each_source_s_loss_is_that_of_its_own_tokens(ranks, flags, sets, tmp_path, capfd):
    run = RUN, "--train-data-path", sets[0], "--valid-data-path", *sets
    train(*run, flags, "--save", tmp_path, "--metrics-file", tmp_path / "metrics", ranks=ranks)
    expected, _ = by_hand(tmp_path, engines.build(*run).streams.valid.microbatches(0, 12, 0))
    (row,) = rows(tmp_path / "metrics", "valid")
    assert {path[-1]: loss for path, loss in row["sources"].items()} == pytest.approx(expected, rel=1e-5)
    assert list(row["sources"]) == sets
    if ranks == 1:
        assert f"lm loss {row['sources'][sets[1]]:.6E} on {sets[1]}\n" in capfd.readouterr().out


def test_multiple_sets_each_get_all_the_batches(sets, tmp_path):
    run = RUN, "--multiple-validation-sets --train-data-path", sets[0], "--valid-data-path", *sets
    train(*run, "--save", tmp_path, "--metrics-file", tmp_path / "metrics")
    expected, counts = by_hand(tmp_path, engines.build(*run).streams.valid.microbatches(0, 36, 0))
    (row,) = rows(tmp_path / "metrics", "valid")
    assert counts == {"a": 12, "b": 12, "c": 12}
    assert {path[-1]: loss for path, loss in row["sources"].items()} == pytest.approx(expected, rel=1e-5)


def test_fixed_validation_reads_the_same_samples_whatever_came_before(sets, tmp_path):
    """The weights do not move, so the loss changes only with the samples."""
    data = "--train-data-path", sets[0], "--valid-data-path", *sets[:2]
    run = RUN, *data, "--lr 0 --eval-iters 1 --eval-interval 1 --override-opt-param-scheduler"
    files = "--save", tmp_path, "--load", tmp_path, "--metrics-file"
    train(*run, *files, tmp_path / "moving")
    for steps in 4, 30:
        train(*run, "--fixed-validation --exit-interval 6 --train-iters", steps, *files, tmp_path / "fixed")
    train(*run, "--fixed-validation --metrics-file", tmp_path / "fixed")
    moving, fixed = ([row["lm_loss"] for row in rows(tmp_path / name, "valid")] for name in ("moving", "fixed"))
    assert len(set(moving)) == len(moving) == 3 and len(set(fixed)) == 1 and len(fixed) == 8
