"""Catch at start-up a split that is too small, or data that another tokenizer made."""

import numpy as np

from megafp8.config import DataConfig
from megafp8.data.corpus import Corpus
from megafp8.data.indexed import IndexedDataset
from megafp8.data.notes import Note
from megafp8.data.splits import SplitData
from megafp8.data.stream import SampleRules
from megafp8.errors import UserError
from megafp8.tokenizer.tokenizers import Tokenizer


def check_size(split: str, split_data: SplitData, config: DataConfig, whole_pass: bool) -> tuple[bool, list[Note]]:
    """Whether the split can be used, and any warnings. Only one that the user never asked for may be dropped."""
    small = [corpus for corpus in split_data.corpora if corpus.tokens <= config.seq_length]
    if not small:
        return True, []
    small.sort(key=lambda corpus: corpus.tokens)
    facts = [
        f"the {split} split of {corpus.dataset.prefix} has {corpus.tokens:,} tokens in {len(corpus.lengths):,} of "
        f"{len(corpus.dataset.lengths):,} sequences, and one sample takes {config.seq_length + 1:,}"
        for corpus in small
    ]
    corpus, fact = small[0], facts[0]
    # Megatron fills a sample by repeating a small corpus, unless it is to be read in one pass.
    one_pass = whole_pass or (split_data.weights is None and len(split_data.corpora) > 1)
    if corpus.tokens and not (len(small) == len(split_data.corpora) and (one_pass or split == "train")):
        return True, [Note(f"small {split}", fact) for fact in facts]
    if split != "train" and config.split is None and (config.data_path or config.data_args_path):
        return False, [Note(f"no {split}", f"{fact}, so that split is left out: set --split to have one")]
    fix = "Give it more data, or lower --seq-length."
    if config.data_path or config.data_args_path:
        fix = "Change --split, which cuts between sequences; a share of 0 leaves a split out. Or add data."
    raise UserError(f"{fact[0].upper()}{fact[1:]}. {fix}")


def check_tokens(dataset: IndexedDataset, tokenizer: Tokenizer, rules: SampleRules, config: DataConfig) -> list[Note]:
    """Look at the ends of a few sequences. An id beyond the vocabulary is an error, and all else is a warning."""
    ends = Corpus(dataset, 0, len(dataset.lengths)).spread(64, slice(-4096, None))
    sequences = [sequence for sequence in ends if len(sequence)]
    if not sequences:
        return []
    ids = np.concatenate(sequences)
    rules.check_ids(ids, dataset.prefix)
    notes = _other_tokenizer(dataset, sequences, tokenizer, config)
    if rules.pad is not None and rules.pad in ids:
        text = (
            f"{dataset.prefix} holds the tokenizer's pad id {rules.pad}, which is fed as id 0 and takes no loss, as in "
            "Megatron: if it separates documents, make it the tokenizer's EOS"
        )
        notes.append(Note("pad", text))
    return notes


def _other_tokenizer(
    dataset: IndexedDataset, sequences: list[np.ndarray], tokenizer: Tokenizer, config: DataConfig
) -> list[Note]:
    """The strongest sign, if there is any."""
    ids, prefix = np.concatenate(sequences), dataset.prefix
    ends = {int(sequence[-1]) for sequence in sequences}

    def doubt(kind: str, fact: str) -> list[Note]:
        return [Note(kind, f"{fact}: was it made with this tokenizer?")]

    if ids.max() >= tokenizer.vocab_size:
        return doubt("high ids", f"{prefix} has the id {ids.max()}, past the tokenizer's {tokenizer.vocab_size}")
    if tokenizer.vocab_size > np.iinfo(dataset.dtype).max + 1:
        return doubt("narrow", f"{prefix} stores {dataset.dtype} ids, too narrow for {tokenizer.vocab_size:,} tokens")
    if tokenizer.eos is not None and tokenizer.eos not in ids:
        if len(ends) == 1 and len(sequences) >= 8:
            return doubt("end", f"sequences of {prefix} end in id {min(ends)}, not the tokenizer's EOD {tokenizer.eod}")
        if config.eod_mask_loss or config.reset_position_ids or config.reset_attention_mask:
            text = f"no EOD (id {tokenizer.eod}) was seen in {prefix}, so masks will not act: use --append-eod"
            return [Note("no EOD", text)]
    if len(ids) >= 10_000 and ids[ids != tokenizer.eos].max(initial=0) < tokenizer.vocab_size // 2:
        return doubt("low ids", f"{prefix} seems to use under half of the tokenizer's {tokenizer.vocab_size:,} ids")
    return []
