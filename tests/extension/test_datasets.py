"""The dataset door: a user's samples, shuffled, dealt to the ranks and resumed by position."""

import json

import numpy as np
import pytest
import torch

import megafp8
import megafp8.cli
from megafp8 import Sample
from megafp8.errors import UserError
from tests import engines
from tests.ranks import run_ranks
from tests.runs import GPT, LLAMA, config, words

NUMBERED = [Sample([number] * 17) for number in range(10)]
EXTENSION = megafp8.Extension(dataset=lambda split: NUMBERED)


def build(samples, *flags):
    return engines.build(GPT, *flags, extension=megafp8.Extension(dataset=lambda split: samples))


def numbers(run, start, count):
    return [int(run.streams.train.sample(position).tokens[0, 0]) for position in range(start, start + count)]


def test_every_pass_has_each_sample_once_in_an_order_that_follows_the_seed():
    run = build(NUMBERED)
    first, second = numbers(run, 0, 10), numbers(run, 10, 10)
    assert sorted(first) == sorted(second) == list(range(10)) and first != second
    assert first == np.random.RandomState([1234, 0]).permutation(10).tolist()  # A checkpoint's place relies on it.
    assert numbers(build(NUMBERED, "--seed 2"), 0, 10) != first


def test_a_sample_is_filled_up_and_its_mask_names_the_tokens_to_predict():
    for mask in [0, 0, 1, 1], [0, 1, 1], torch.tensor([True, False, True, True]):
        batch = build([Sample(torch.tensor([5, 6, 7, 8]), mask)]).streams.train.sample(0)
        assert batch.tokens[0, :3].tolist() == [5, 6, 7] and batch.labels[batch.loss_mask].tolist() == [7, 8]
    assert not build([Sample([5])]).streams.train.sample(0).loss_mask.any()


def test_the_padding_id_is_an_ordinary_token_in_a_users_sample():
    batch = build([Sample([1, 3, 3, 2])], "--null-tokenizer-pad-id 3").streams.train.sample(0)
    assert batch.labels[batch.loss_mask].tolist() == [3, 3, 2] and batch.tokens[0, :3].tolist() == [1, 3, 3]


@pytest.mark.slow
@pytest.mark.parametrize("model", [GPT, LLAMA], ids=["gpt", "llama"])
def test_packed_documents_have_the_loss_that_they_have_apart(model):
    first, second = [3, 1, 4, 1, 5, 9], [2, 7, 1, 8, 2, 8, 1]
    packed = Sample(first + second, [at != 6 for at in range(13)], document_starts=[0, 6])

    def loss(samples):
        run = build(samples, model, "--global-batch-size 2")
        sums = run.engine.evaluate(engines.next_batch(run))
        return sums.losses["lm_loss"] / sums.tokens

    assert loss([packed]) == pytest.approx(loss([Sample(first), Sample(second)]), rel=1e-6)
    assert loss([packed]) != pytest.approx(loss([Sample(packed.tokens, packed.loss_mask)]), rel=1e-4)


def test_full_validation_takes_each_sample_once():
    def loss(*flags):
        rows = megafp8.train(config(GPT, "--skip-train", *flags), EXTENSION).metrics
        return next(row["lm_loss"] for row in rows if row["kind"] == "valid")

    assert loss("--full-validation") == pytest.approx(loss("--eval-iters 1 --eval-global-batch-size 10"), rel=1e-6)


def test_the_flags_give_the_splits_that_the_door_does_not(corpus):
    only_train = megafp8.Extension(dataset=lambda split: NUMBERED if split == "train" else None)
    ours, plain = (engines.build(GPT, corpus, "--eval-iters 1", extension=each) for each in (only_train, None))
    assert np.array_equal(ours.streams.valid.sample(3).tokens, plain.streams.valid.sample(3).tokens)
    assert "replace the data flags' for train" in ours.streams.summary()[-1]
    assert engines.build(GPT, "--eval-iters 1", extension=only_train).streams.valid is None


def test_a_resumed_run_is_told_if_the_order_has_changed(tmp_path):
    megafp8.train(config(GPT, "--exit-interval 2 --save", tmp_path), EXTENSION)
    assert "warning" not in str(build(NUMBERED, "--load", tmp_path).streams.summary())
    for changed in NUMBERED[:9], NUMBERED[::-1]:
        assert "samples may come again" in build(changed, "--load", tmp_path).streams.summary()[-1]


def test_the_samples_command_shows_them_and_needs_the_extension_of_a_saved_run(tmp_path, capsys):
    flag = "--extension tests.extension.test_datasets:EXTENSION"
    megafp8.cli.main(words("samples", GPT, flag, "--count 10"))
    shown = [json.loads(line)["tokens"][0] for line in capsys.readouterr().out.splitlines()]
    assert shown == numbers(build(NUMBERED), 0, 10)
    megafp8.train(config(GPT, flag, "--save", tmp_path))
    with pytest.raises(SystemExit):
        megafp8.cli.main(words("samples", GPT, "--mock-data --load", tmp_path))
    assert "come from the extension tests.extension.test_datasets:EXTENSION" in capsys.readouterr().err


@pytest.mark.parametrize(
    ("samples", "message"),
    [
        (iter(NUMBERED), "is a list_iterator. To be shuffled"),
        ([], "train dataset is empty"),
        ([[1, 2, 3]], "Item 0 of the extension's train dataset is a list"),
        ([Sample(range(18))], "has 18 tokens. With --seq-length 16"),
        ([Sample([])], "has 0 tokens"),
        ([Sample([[1, 2], [3, 4]])], r"of shape \[2, 2\]"),
        ([Sample([1.5, 2])], "whole numbers"),
        ([Sample("text")], "whole numbers"),
        ([Sample([1, 2, 3, 4], [1, 1])], "needs a 0 or a 1 for each"),
        ([Sample([1, 2], [0.5, 1])], "needs a 0 or a 1 for each"),
        ([Sample([1, 2], document_starts=[2])], "must be offsets"),
        ([Sample([1, 2]), Sample([1, 67])], "item 1 of the extension's train dataset, has the token id 67"),
        ([Sample([1, -100])], "token id -100"),
        ([Sample([1, 2]), Sample([1, 2], document_starts=[0])], "the dataset's first item has none"),
        (None, "There is no data"),
    ],
)
def test_a_wrong_dataset_is_named(samples, message):
    with pytest.raises(UserError, match=message):
        engines.next_batch(build(samples))


class Drawing:
    def __init__(self, draw):
        self.draw = draw

    def __len__(self):
        return 10

    def __getitem__(self, index):
        return Sample(self.draw(index))


def test_an_item_must_follow_from_its_index_and_leave_torchs_generator_alone():
    assert build(Drawing(lambda index: np.random.default_rng(index).integers(60, size=9)))
    with pytest.raises(UserError, match="differs each time"):
        build(Drawing(lambda index: np.random.default_rng().integers(60, size=9)))
    with torch.random.fork_rng(), pytest.raises(UserError, match="uses torch's default generator"):
        torch.manual_seed(99)
        build(Drawing(lambda index: torch.randint(60, (9,), generator=torch.manual_seed(index))))


def refusal_of_a_share():
    with pytest.raises(UserError) as error:
        build(NUMBERED[torch.distributed.get_rank() :: 2])
    return str(error.value)


def test_the_ranks_must_build_the_same_dataset():
    assert all("not the same on rank 1" in message for message in run_ranks(2, refusal_of_a_share))
