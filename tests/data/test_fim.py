"""Fill-in-the-middle. The tests read each rewritten sample back by the rule, and compare it with the plain sample."""

import collections
import json
import random
import re

import numpy as np
import pytest
import sentencepiece
import tokenizers
from tokenizers import decoders, models, pre_tokenizers, processors, trainers

import megafp8
from megafp8.cli import main
from megafp8.errors import UserError
from tests.data.corpora import open_streams, read, write_dataset
from tests.runs import GPT, assert_identical, layout, rows, stored_state, train, words
from tests.training.faults import events, resumable

SPECIAL = ["<|endoftext|>", "<fim_prefix>", "<fim_middle>", "<fim_suffix>", "<fim_pad>", "<file>", "<s>"]
EOD, P, M, S, PAD, FILE, BOS = range(7)
WORDS = ["def", "return", "river", "stone", "café", "(x):\n", "bird", "over"]
LENGTH = 160


def texts(count, seed):
    generator = random.Random(seed)
    return [" ".join(generator.choices(WORDS, k=generator.randint(2, 12))) for _ in range(count)]


@pytest.fixture(scope="module")
def model():
    """Its template adds a BOS, which the parts of a document must not get."""
    model = tokenizers.Tokenizer(models.BPE())
    model.pre_tokenizer, model.decoder = pre_tokenizers.ByteLevel(add_prefix_space=False), decoders.ByteLevel()
    alphabet = pre_tokenizers.ByteLevel.alphabet()
    trainer = trainers.BpeTrainer(special_tokens=SPECIAL, initial_alphabet=alphabet, show_progress=False)
    model.train_from_iterator(texts(50, seed=0), trainer)
    model.post_processor = processors.TemplateProcessing("<s> $A", special_tokens=[("<s>", BOS)])
    return model


@pytest.fixture(scope="module")
def data(model, tmp_path_factory):
    """Flags by the name of a dataset."""
    folder = tmp_path_factory.mktemp("fim")
    model.save(str(folder / "tokenizer.json"))
    (folder / "tokenizer_config.json").write_text(json.dumps({"eos_token": SPECIAL[EOD], "bos_token": "<s>"}))
    documents = {
        "plain": [[*ids(model, text), EOD] for text in texts(900, seed=1)],
        "other": [[*ids(model, text), EOD] for text in texts(900, seed=2)],
        "with_bos": [[BOS, *ids(model, text), EOD] for text in texts(900, seed=3)],
        "no_eod": [ids(model, text) for text in texts(900, seed=4)],
        "files": [[*ids(model, "<file>".join(texts(3, seed))), EOD] for seed in range(400)],
        "one_token_a_letter": [[*(ids(model, letter)[0] for letter in "return" * 9), EOD]] * 50,
    }
    common = f"--tokenizer-type HuggingFaceTokenizer --tokenizer-model {folder} --seq-length {LENGTH} --split 8,1,1"
    return {name: f"{common} --data-path {write_dataset(folder / name, each)}" for name, each in documents.items()}


def ids(model, text):
    return model.encode(text, add_special_tokens=False).ids


def samples(*flags, count=40, split="train", **options):
    return read(getattr(open_streams(*words(*flags), **options), split), 0, count, options.get("dp", 1))


def split_at(tokens, separator):
    parts = [[]]
    for token in tokens:
        parts.append([]) if token == separator else parts[-1].append(token)
    return parts


def form_of(model, rewritten, original):
    """None, PSM or SPM. Fails unless the rule leads from the original to the rewritten document."""
    if rewritten == original:
        return None
    text = model.decode(original, skip_special_tokens=False)
    for low in range(len(text) + 1):
        for high in range(low, len(text) + 1):
            if not model.decode(rewritten).endswith(text[low:high]):
                continue
            prefix, middle, suffix = ids(model, text[:low]), ids(model, text[low:high]), ids(model, text[high:])
            if rewritten == [P, *prefix, S, *suffix, M, *middle]:
                return "PSM"
            if rewritten == [P, S, *suffix, M, *prefix, *middle]:
                return "SPM"
    raise AssertionError(f"{rewritten} is no rewriting of {original}")


def whole_documents(rewritten, plain):
    """Pairs of them. A sample's last may be cut short, and its first may start inside a character."""
    for ours, theirs in zip(rewritten, plain, strict=True):
        assert len(ours) == LENGTH + 1
        yield from list(zip(split_at(ours, EOD)[:-1], split_at(theirs, EOD), strict=False))[1:]


@pytest.mark.parametrize(("rate", "spm_rate"), [(0.5, 0.5), (1, 0), (0.25, 1)])
def test_documents_are_rewritten_by_the_rule_at_the_given_rates(data, model, rate, spm_rate):
    fim = f"--fim-data --fim-rate {rate} --fim-spm-rate {spm_rate}"
    pairs = list(whole_documents(samples(data["plain"], fim), samples(data["plain"])))
    forms = collections.Counter("kept" if P not in ours else "SPM" if ours[1] == S else "PSM" for ours, _ in pairs)
    assert len(pairs) > 300
    for ours, theirs in pairs[:60]:
        assert (form_of(model, ours, theirs) is None) == (P not in ours)
    # Four standard deviations. A PSM with an empty prefix looks like an SPM, which is about one in twenty.
    assert 1 - forms["kept"] / len(pairs) == pytest.approx(rate, abs=4 * (rate * (1 - rate) / len(pairs)) ** 0.5)
    assert forms["SPM"] / (len(pairs) - forms["kept"]) == pytest.approx(spm_rate, abs=0.15)


def test_the_two_cuts_are_uniform_over_the_characters(data, model):
    pairs = whole_documents(samples(data["plain"], "--fim-data --fim-rate 1 --fim-spm-rate 0"), samples(data["plain"]))
    shares = []
    for ours, theirs in pairs:
        prefix, suffix, middle = (
            ours[1 : ours.index(S)],
            ours[ours.index(S) + 1 : ours.index(M)],
            ours[ours.index(M) + 1 :],
        )
        parts = [model.decode(part) for part in (prefix, middle, suffix)]
        assert "".join(parts) == model.decode(theirs)
        shares.append([len(part) / len("".join(parts)) for part in parts])
    assert np.mean(shares, axis=0) == pytest.approx([1 / 3] * 3, abs=0.05)  # Each has a standard error of 0.012.


def test_a_rate_of_zero_changes_nothing(data):
    assert samples(data["plain"], "--fim-data --fim-rate 0") == samples(data["plain"])


def test_files_are_rewritten_apart_within_a_chosen_document(data, model):
    fim = "--fim-data --fim-rate 0.5 --fim-split-sample <file> --fim-fragment-rate"
    for rate, expected in ((1, {0, 3}), (0.5, {0, 1, 2, 3})):
        pairs = list(whole_documents(samples(data["files"], fim, rate), samples(data["files"])))
        assert {ours.count(P) for ours, _ in pairs} == expected
    for ours, theirs in pairs[:15]:
        for pair in zip(split_at(ours, FILE), split_at(theirs, FILE), strict=True):
            form_of(model, *pair)


def test_text_with_the_excluded_prefix_is_left_alone(data, model):
    rewritten = samples(data["plain"], "--fim-data --fim-rate 1 --fim-no-prefix def")
    kept = [
        (ours == theirs, model.decode(theirs)) for ours, theirs in whole_documents(rewritten, samples(data["plain"]))
    ]
    assert {is_kept for is_kept, _ in kept} == {True, False}
    assert all(is_kept == text.startswith("def") for is_kept, text in kept)


def test_a_bos_stays_in_front_and_no_part_gets_one(data, model):
    pairs = whole_documents(
        samples(data["with_bos"], "--fim-data --fim-rate 1", count=4), samples(data["with_bos"], count=4)
    )
    for ours, theirs in pairs:
        assert ours[0] == BOS and form_of(model, ours[1:], theirs[1:])


def test_a_sample_that_has_become_shorter_is_filled_up(data):
    for sample in samples(data["one_token_a_letter"], "--fim-data --fim-rate 1", count=4):
        assert re.fullmatch("[^p]+p{40,}", "".join("p" if token == PAD else "." for token in sample))


def test_the_draws_depend_on_seed_split_and_position_alone(data):
    blend = f"--data-path 1 {data['plain'].split()[-1]} 2 {data['other'].split()[-1]} --eval-iters 4 --fim-data"
    flags = data["plain"], blend
    whole = samples(*flags, count=24)
    assert whole == samples(*flags, "--micro-batch-size 3 --global-batch-size 6", dp=2, count=24)
    stream = open_streams(*words(*flags), consumed=16).train
    assert read(stream, 16, 8) == whole[16:] and read(stream, 0, 4) == whole[:4]
    for split in "valid", "test":
        assert any(P in sample for sample in samples(*flags, count=4, split=split))

    def alike(*more, **options):
        """Every sample of this dataset is the same text, so only the draws can differ."""
        return samples(
            data["one_token_a_letter"],
            "--seq-length 55 --eval-iters 4 --fim-data --fim-rate 1",
            *more,
            count=4,
            **options,
        )

    assert len({*alike(), *alike("--seed 2"), *alike(split="valid")}) == 12


def test_masks_and_positions_follow_the_rewritten_tokens(data):
    masks = "--fim-data --eod-mask-loss --reset-position-ids --reset-attention-mask"
    batch = open_streams(*words(data["plain"], masks)).train.sample(0)
    tokens = batch.tokens[0].tolist()
    starts = [0, *(index + 1 for index, token in enumerate(tokens[:-1]) if token == EOD)]
    assert P in tokens and batch.document_starts.tolist() == [*starts, LENGTH]
    assert np.flatnonzero(batch.position_ids[0] == 0).tolist() == starts
    assert batch.loss_mask[0].tolist() == [token != EOD for token in tokens]


def test_stored_sequences_stay_apart_under_their_mask(data, model):
    def documents(*flags):
        batch = open_streams(*words(data["no_eod"], "--dataloader-inter-document-masking", *flags)).train.sample(0)
        return [part.tolist() for part in np.split(batch.tokens[0], batch.document_starts[1:-1])]

    pairs = list(zip(documents("--fim-data --fim-rate 1")[:-1], documents(), strict=False))[1:]
    assert len(pairs) > 5 and all(form_of(model, *pair) for pair in pairs)


def test_an_id_beyond_the_vocabulary_is_still_refused(data, model, tmp_path):
    good = [[*ids(model, text), EOD] for text in texts(400, seed=5)]
    for sequence in good[1:5]:  # The check at start-up does not look at these.
        sequence[0] = 9999
    flags = (
        data["plain"],
        "--split 1 --fim-data --fim-rate 1 --seq-length 16 --data-path",
        write_dataset(tmp_path / "bad", good),
    )
    stream = open_streams(*words(*flags)).train
    with pytest.raises(UserError, match="has the token id 9999"):
        read(stream, 0, stream.pass_length)


def test_sentencepiece_takes_its_own_names_for_the_tokens(tmp_path):
    names = ["<PRE>", "<MID>", "<SUF>", "<FILL>"]
    prefix = tmp_path / "pieces"
    sentencepiece.SentencePieceTrainer.train(
        sentence_iterator=iter(texts(99, 0)),
        model_prefix=str(prefix),
        vocab_size=34,
        control_symbols=names,
        minloglevel=2,
    )
    pieces = sentencepiece.SentencePieceProcessor(model_file=f"{prefix}.model")
    dataset = write_dataset(tmp_path / "data", [[*pieces.encode(text), pieces.eos_id()] for text in texts(99, 1)])
    flags = f"--tokenizer-type SentencePieceTokenizer --tokenizer-model {prefix}.model --data-path {dataset}"
    flags += " --seq-length 99 --fim-data --fim-rate 1 --fim-spm-rate 0"
    with pytest.raises(UserError, match="--fim-prefix-token is <fim_prefix>, which is no single token"):
        samples(flags)
    roles = "--fim-prefix-token <PRE> --fim-middle-token <MID> --fim-suffix-token <SUF> --fim-pad-token <FILL>"
    (sample,) = samples(flags, roles, count=1)
    marks = [name for name in map(pieces.id_to_piece, sample) if name in (*names, "</s>")]
    assert marks[marks.index("<PRE>") :][:5] == ["<PRE>", "<SUF>", "<MID>", "</s>", "<PRE>"]


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        ("--tokenizer-type NullTokenizer", "NullTokenizer has none"),
        ("--mock-data", "--mock-data reads none"),
        ("--sft", "--sft reads none"),
        ("--fim-eod-token <end>", "--fim-eod-token is <end>, which is no single token"),
        ("--fim-split-sample <file>", "needs --fim-fragment-rate"),
        ("--fim-rate 1.5", "over the limit of 1"),
    ],
)
def test_what_cannot_work_is_refused(data, flags, message):
    with pytest.raises(UserError, match=message):
        samples(data["plain"], "--fim-data", flags)


def test_an_extensions_samples_are_refused(data):
    extension = megafp8.Extension(dataset=lambda split: [megafp8.Sample([1, 2, 3])])
    with pytest.raises(UserError, match="not an extension's samples"):
        samples(data["plain"], "--fim-data", extension=extension)


def test_the_samples_command_prints_what_is_trained_on(data, capsys):
    main(words("samples", data["plain"], "--fim-data --train-samples 10 --eval-iters 0 --count 2 --decode"))
    printed = [json.loads(line) for line in capsys.readouterr().out.splitlines()]
    assert [tuple(row["tokens"]) for row in printed] == samples(data["plain"], "--fim-data", count=2)
    assert "<fim_middle>" in printed[0]["text"]


def test_a_run_resumes_exactly_and_turning_it_off_is_a_change(data, tmp_path):
    flags = GPT, data["plain"], "--seq-length 32 --fim-data --eval-iters 1 --eval-interval 3"
    whole, broken = tmp_path / "whole", tmp_path / "broken"
    train(*flags, *resumable(whole))
    for _ in range(2):
        train(*flags, *resumable(broken), "--exit-interval 2")
    assert_identical(stored_state(broken), stored_state(whole))
    assert rows(broken / "metrics", "valid") == rows(whole / "metrics", "valid") and not events(broken, "change")
    train(*flags[:2], "--seq-length 32 --train-iters 5", *resumable(broken))
    assert "--fim-data: on -> off" in rows(broken / "metrics", "event")[-2]["changes"]


@pytest.mark.slow
def test_every_layout_reads_the_same_rewritten_samples(data, tmp_path):
    flags = GPT, data["plain"], "--seq-length 32 --fim-data --fim-rate 1 --reset-attention-mask --metrics-file"
    train(*flags, tmp_path / "alone")
    train(*flags, tmp_path / "split", layout(pp=2), ranks=4)
    alone, split = ([row["lm_loss"] for row in rows(tmp_path / name)] for name in ("alone", "split"))
    assert split == pytest.approx(alone, rel=1e-5)
