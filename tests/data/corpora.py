"""Small datasets and streams for the data tests."""

import json

import numpy as np

from megafp8.config import Config
from megafp8.data.indexed import writing
from megafp8.data.loader import build_streams
from megafp8.tokenizer.tokenizers import build_tokenizer

NULL = ["--tokenizer-type", "NullTokenizer", "--vocab-size", "60000"]
EOD = 59999


def write_dataset(prefix, sequences, dtype="<u2"):
    """One document for each sequence."""
    with writing(prefix, np.dtype(dtype)) as writer:
        lengths = np.array([len(sequence) for sequence in sequences])
        writer.add(np.concatenate(sequences), lengths, np.arange(1, len(sequences) + 1))
    return str(prefix)


def unique_dataset(prefix, first, count, seed=0):
    """The ids from `first`, each once, in sequences of uneven lengths."""
    cuts = np.unique(np.random.default_rng(seed).integers(1, count, count // 6))
    return write_dataset(prefix, np.split(np.arange(first, first + count), cuts))


def overwrite(prefix, start, ids):
    """Edit a dataset of 16-bit ids in place."""
    with open(f"{prefix}.bin", "r+b") as file:
        file.seek(2 * start)
        file.write(np.array(ids, "<u2").tobytes())


def open_streams(*words, state=None, consumed=0, dp=1, extension=None):
    """Streams for these flags. The state goes through JSON, as it does in a checkpoint."""
    defaults = ["--seq-length", 4, "--micro-batch-size", 1, "--eval-iters", 0, "--train-samples", 10]
    config = Config.from_args([*NULL, *defaults, *words]).replace(world_size=dp)
    if extension:
        config = config.replace(user_code=extension)
    state = json.loads(json.dumps(state))
    return build_streams(config, build_tokenizer(config.tokenizer), state, {"train": consumed, "valid": consumed})


def read(stream, start, count, dp=1):
    """A global batch as its ranks read it: each sample's L + 1 tokens, in the order of the stream."""
    samples = {}
    for rank in range(dp):
        for batch in stream.microbatches(start, count, rank):
            for position, tokens, labels in zip(batch.sample_ids, batch.tokens, batch.labels, strict=True):
                samples[position] = (*tokens.tolist(), int(labels[-1]))
    assert sorted(samples) == list(range(start, start + count))
    return [samples[position] for position in sorted(samples)]
