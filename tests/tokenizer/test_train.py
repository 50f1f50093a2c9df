"""What a tokenizer is trained on."""

import itertools

import sentencepiece

from megafp8.tokenizer.train import sample_text, train_sentencepiece


def test_the_sample_stays_small_and_uniform_when_long_texts_follow_short_ones():
    short = ("ab" for _ in range(50_000))
    long = (f"{number:0200}" for number in range(50_000))
    sample = sample_text(itertools.chain(short, long), 100_000)
    assert 100_000 < sum(map(len, sample)) <= 200_000
    # About 2,000 pieces are kept, half from each part, so these bounds lie four deviations out or more.
    numbers = [int(piece) for piece in sample if piece != "ab"]
    assert 0.45 < len(numbers) / len(sample) < 0.55 and 23_000 < sum(numbers) / len(numbers) < 27_000


def test_text_beside_a_progress_bar_is_learned():
    model = train_sentencepiece(["other words", *["zebra \u2585 zebra"] * 50], 280)
    assert sentencepiece.SentencePieceProcessor(model_proto=model).encode("zebra", out_type=str) == ["\u2581zebra"]
