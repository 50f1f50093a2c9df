"""Fill-in-the-middle: how token files' documents are rewritten to teach infilling."""

from dataclasses import dataclass

from megafp8.config.flags import flag


@dataclass(frozen=True)
class FimConfig:
    """Fill-in-the-middle."""

    fim_data: bool = flag(
        False, "Train fill-in-the-middle (FIM): move the middle of some documents to their end, in every split."
    )
    fim_rate: float = flag(0.5, "Fraction of the documents that are rewritten.", at_least=0, at_most=1)
    fim_spm_rate: float = flag(
        0.5, "Fraction of the rewritten documents in suffix-prefix-middle (SPM) order.", at_least=0, at_most=1
    )
    fim_split_sample: str | None = flag(
        None, "Token that separates a document's files, which are then rewritten one by one."
    )
    fim_fragment_rate: float | None = flag(
        None, "With --fim-split-sample, the fraction of a document's files that are rewritten.", at_least=0, at_most=1
    )
    fim_no_prefix: str | None = flag(None, "Leave alone a document or a file that starts with this text.")
    fim_prefix_token: str = flag("<fim_prefix>", "Token that marks the prefix.")
    fim_middle_token: str = flag("<fim_middle>", "Token that marks the middle.")
    fim_suffix_token: str = flag("<fim_suffix>", "Token that marks the suffix.")
    fim_pad_token: str = flag("<fim_pad>", "Token that pads a sample that has become shorter.")
    fim_eod_token: str = flag("<|endoftext|>", "Token that ends a document, as the tokenizer's own EOD always does.")
