"""Tell a tokenizer that was extended or touched up from another vocabulary."""

from megafp8.tokenizer.tokenizers import Tokenizer

PROBED_IDS = 2000
# Labs rename reserved tokens, of which a vocabulary has under 1%. A retrained one agrees on little but its bytes.
MOST_RENAMED = 0.05


def other_vocabulary(tokenizer: Tokenizer, earlier: Tokenizer) -> str | None:
    """An example in words, if many of the ids that both have mean other tokens."""
    if not (tokenizer.files() and earlier.files()):  # NullTokenizer has no files, and gives its ids no meaning.
        return None
    size = min(tokenizer.vocab_size, earlier.vocab_size)
    ids = range(0, size, max(1, size // PROBED_IDS))
    renamed = [each for each in ids if _text(tokenizer, each) != _text(earlier, each)]
    if len(renamed) <= MOST_RENAMED * len(ids):
        return None
    example = renamed[len(renamed) // 2]
    return f"id {example} is {_text(tokenizer, example)!r}, and was {_text(earlier, example)!r}"


def _text(tokenizer: Tokenizer, token: int) -> str:
    """Libraries differ on the space before a lone token."""
    return tokenizer.decode([token]).strip()
