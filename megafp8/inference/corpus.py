"""Cut text or token files into windows, deal those out to the ranks, and sum their losses.

Consecutive windows share one token, which the first predicts and the second starts from. So no token is scored twice or
left out, and a window is the same whichever rank and batch it falls to.
"""

import itertools
import math
import operator
from collections.abc import Iterator
from dataclasses import dataclass, field

import numpy as np

from megafp8.data.indexed import IndexedDataset
from megafp8.errors import UserError
from megafp8.inference.network import Network, require_known_ids
from megafp8.inference.progress import progress
from megafp8.inference.scoring import Window, scores
from megafp8.parallel.control import Control
from megafp8.preprocess.documents import DocumentReader, InputConfig, texts
from megafp8.preprocess.notes import SKIP_HINT, Skipped, listed
from megafp8.preprocess.records import Record
from megafp8.tokenizer.tokenizers import Tokenizer


@dataclass
class Corpus:
    """The counts are those of all ranks together."""

    windows: list[Window] = field(default_factory=list)  # This rank's.
    tokens: int = 0  # That are scored.
    documents: int = 0
    text_bytes: int = 0  # In UTF-8. 0 if there is no tokenizer to tell.
    notes: list[str] = field(default_factory=list)


@dataclass(frozen=True)
class Cutter:
    seq_length: int
    vocabulary: int  # The model's.
    limit: int | None  # Of documents.
    control: Control
    enough: float = math.inf  # Of text, no document is read once there are this many tokens.

    def text(self, config: InputConfig, tokenizer: Tokenizer) -> Corpus:
        """Each text is scored by itself. Every rank reads all of them, so that they can share one long document."""
        reader, corpus, skipped = DocumentReader(config), Corpus(), Skipped()
        if self.control.size > 1:
            require_files(reader)
        turns = itertools.cycle(range(self.control.size))
        for record in reader:
            try:
                document = self._encoded(record, config, tokenizer)
            except UserError as error:
                if not config.skip_bad_lines:
                    raise UserError(f"{error} {SKIP_HINT}") from None
                skipped.add(str(error))
                continue
            for tokens, text_bytes in document:
                for window in self._windows(tokens):
                    if next(turns) == self.control.rank:
                        corpus.windows.append(window)
                corpus.tokens += len(tokens) - 1
                corpus.text_bytes += text_bytes
            corpus.documents += bool(document)
            if corpus.documents == self.limit or corpus.tokens >= self.enough:
                break
        corpus.notes = [*reader.notes(), *skipped.notes()]
        if not corpus.tokens:
            raise UserError("\n".join([f"{listed(config.input)} holds no text to score.", *corpus.notes]))
        return corpus

    def token_file(self, prefix: str, tokenizer: Tokenizer | None) -> Corpus:
        """The documents follow each other in the file's order, and windows reach across them, as in training."""
        control, dataset = self.control, IndexedDataset(prefix)
        dataset.verify()
        documents = min(len(dataset.boundaries) - 1, self.limit or len(dataset.boundaries))
        sequences = int(dataset.boundaries[documents])
        tokens = dataset.tokens[: dataset.lengths[:sequences].sum(dtype=np.int64)]
        if len(tokens) < 2:
            raise UserError(f"The dataset {prefix} gives {len(tokens)} tokens, and a loss takes two. Give more.")
        own_bytes = 0
        with control.agreed():
            for number in range(control.rank, sequences, control.size):
                own_bytes += self._checked_bytes(dataset, number, tokenizer)
        windows = list(itertools.islice(self._windows(tokens), control.rank, None, control.size))
        return Corpus(windows, len(tokens) - 1, documents, control.reduce(own_bytes, operator.add))

    def _windows(self, tokens: np.ndarray) -> Iterator[Window]:
        for start in range(0, len(tokens) - 1, self.seq_length):
            stretch = tokens[start : start + self.seq_length + 1]
            yield Window(stretch, scored=len(stretch) - 1)

    def _encoded(self, record: Record, config: InputConfig, tokenizer: Tokenizer) -> list[tuple[np.ndarray, int]]:
        """Each of a document's texts as tokens, and its bytes. The first token only gives the others a start."""
        found = []
        for text in itertools.chain.from_iterable(texts(record, config)):
            try:
                ids = tokenizer.encode(text)
                if ids[:1] != [tokenizer.bos]:
                    ids.insert(0, tokenizer.eod)  # In training, a document follows the end of another.
                require_known_ids(min(ids), max(ids), self.vocabulary)
            except UserError as error:
                raise record.error(error) from None
            if text and len(ids) > 1:
                found.append((np.array(ids, np.int32), len(text.encode())))
        return found

    def _checked_bytes(self, dataset: IndexedDataset, number: int, tokenizer: Tokenizer | None) -> int:
        """Of a sequence's text, in which the tokens that mark a document's ends have no part."""
        ids = dataset.sequence(number)
        try:
            require_known_ids(int(ids.min(initial=0)), int(ids.max(initial=0)), self.vocabulary)
        except UserError as error:
            raise UserError(f"The dataset {dataset.prefix}, sequence {number}: {error}") from None
        if tokenizer is None:
            return 0
        marks = (tokenizer.bos, tokenizer.eos)
        return len(tokenizer.decode([token for token in ids.tolist() if token not in marks]).encode())


def require_files(reader: DocumentReader) -> None:
    if pipes := [str(path) for path in reader.files if not path.is_file()]:
        raise UserError(f"Every rank reads the input, so it cannot be a pipe, as {listed(pipes)} is. Save it first.")


def measure(network: Network, corpus: Corpus, batch_size: int | None, control: Control) -> dict[str, float | None]:
    """The loss in nats a token, and what follows from it, on every rank."""
    with progress(control, sum(window.scored for window in corpus.windows), "tokens") as advance:
        own = scores(network, corpus.windows, batch_size, advance)
    nats = -control.reduce(sum(score.log_probability for score in own), operator.add)
    with np.errstate(over="ignore"):
        perplexity = float(np.exp(nats / corpus.tokens))
    return {
        "lm_loss": nats / corpus.tokens,
        "perplexity": perplexity,
        "bits_per_byte": nats / math.log(2) / corpus.text_bytes if corpus.text_bytes else None,
        "tokens": corpus.tokens,
        "bytes": corpus.text_bytes or None,
        "documents": corpus.documents,
    }
