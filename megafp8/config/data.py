"""Where tokens come from, and how they become samples."""

from dataclasses import dataclass

from megafp8.config import limits
from megafp8.config.flags import flag

TOKENIZER_TYPES = [
    "GPT2BPETokenizer",
    "SentencePieceTokenizer",
    "GPTSentencePieceTokenizer",
    "Llama2Tokenizer",
    "Llama3Tokenizer",
    "HuggingFaceTokenizer",
    "PretrainedFromHF",
    "HFTokenizer",
    "SFTTokenizer",
    "TikTokenizer",
    "NullTokenizer",
]
DEFAULT_SPLIT = "969,30,1"


@dataclass(frozen=True)
class TokenizerConfig:
    """Tokenizer."""

    tokenizer_type: str = flag("GPT2BPETokenizer", "Type of the tokenizer.", choices=TOKENIZER_TYPES)
    tokenizer_model: str | None = flag(
        None,
        "SentencePiece or tiktoken file, or Hugging Face folder or name.",
        also=["--tokenizer-name-or-path"],
        path=True,
        may_be_empty=True,
    )
    vocab_file: str | None = flag(None, "GPT-2's vocab.json.", path=True, may_be_empty=True)
    merge_file: str | None = flag(None, "GPT-2's merges.txt.", path=True, may_be_empty=True)
    vocab_size: int | None = flag(
        None, "Vocabulary size of NullTokenizer and TikTokenizer.", at_least=1, at_most=limits.MAX_VOCABULARY
    )
    padded_vocab_size: int | None = flag(
        None,
        "Train a vocabulary of this size, though the tokenizer's or the checkpoint's is smaller.",
        at_least=1,
        at_most=limits.MAX_VOCABULARY,
    )
    tiktoken_pattern: str = flag("v2", "TikTokenizer's pre-tokenization pattern.", choices=["v1", "v2"])
    tiktoken_num_special_tokens: int = flag(1000, "Ids that TikTokenizer reserves, from 0.", at_least=7)
    tokenizer_hf_no_include_special_tokens: bool = flag(False, "Leave out a Hugging Face template's BOS and EOS.")
    null_tokenizer_eod_id: int | None = flag(
        None, "NullTokenizer's end-of-document id; its last id if unset.", at_least=0, at_most=limits.MAX_VOCABULARY
    )
    null_tokenizer_pad_id: int = flag(
        -1, "NullTokenizer's padding id; -1 for none.", at_least=-1, at_most=limits.MAX_VOCABULARY
    )


@dataclass(frozen=True)
class DataConfig:
    """Data."""

    seq_length: int = flag(
        0, "Input tokens in a sample. Required.", also=["--encoder-seq-length"], at_least=1, at_most=limits.MAX_TOKENS
    )
    data_path: tuple[str, ...] = flag(
        (),
        "Prefixes of the .bin and .idx files that `megafp8 preprocess` wrote, or WEIGHT PREFIX pairs to blend.",
        path=True,
        may_be_empty=True,
    )
    sft: bool = flag(
        False, "Supervised fine-tuning: the data flags name files of conversations, and the loss is on the answers."
    )
    split: str | None = flag(None, "Proportions of --data-path for training, validation and test; 969,30,1 if unset.")
    data_args_path: str | None = flag(None, "File that holds the value of --data-path.", path=True)
    train_data_path: tuple[str, ...] = flag(
        (), "Like --data-path, but whole datasets for training alone.", path=True, may_be_empty=True
    )
    valid_data_path: tuple[str, ...] = flag((), "As --train-data-path, for validation.", path=True)
    test_data_path: tuple[str, ...] = flag((), "As --train-data-path, for the test.", path=True)
    per_split_data_args_path: str | None = flag(
        None, "JSON file with each split's data paths, under train, valid and test.", path=True
    )
    phase_transition_iterations: str | None = flag(
        None, "Steps, as A,B, at which to save and stop. The next launch starts its training data at sample 0."
    )
    mid_level_dataset_surplus: float = flag(
        0.005, "Fraction of extra samples to index for each dataset of a blend.", at_least=0
    )
    data_cache_path: str | None = flag(
        None, "Folder in which ranks and runs share sample indices and conversations' tokens.", path=True
    )
    dataloader_type: str = flag("single", "cyclic reshuffles the samples at every pass.", choices=["single", "cyclic"])
    no_data_sharding: bool = flag(False, "Let the cyclic loader shuffle across data-parallel ranks.")
    mock_data: bool = flag(False, "Train on synthetic counting sequences.")
    eod_mask_loss: bool = flag(False, "Take no loss where the input is the end-of-document token.")
    reset_position_ids: bool = flag(False, "Restart learned positions after each document.")
    reset_attention_mask: bool = flag(False, "Let no token attend to an earlier document.")
    dataloader_inter_document_masking: bool = flag(False, "Restart attention and positions at each stored sequence.")
    allow_ambiguous_pad_tokens: bool = flag(False, "Mask the padding id even if another special token shares it.")

    @property
    def names_data(self) -> bool:
        """Whether any flag says what to read."""
        by_split = self.train_data_path or self.valid_data_path or self.test_data_path or self.per_split_data_args_path
        return bool(self.mock_data or self.data_path or self.data_args_path or by_split)

    @property
    def masks_documents(self) -> bool:
        """Whether attention stops at the borders between documents."""
        return self.sft or self.reset_attention_mask or self.dataloader_inter_document_masking
