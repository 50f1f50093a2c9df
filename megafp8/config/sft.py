"""Fine-tuning on conversations."""

from dataclasses import dataclass

from megafp8.config.flags import flag


@dataclass(frozen=True)
class SftConfig:
    """Fine-tuning on conversations, with --sft."""

    train_epochs: float | None = flag(None, "Length of the run in epochs over the conversations.", at_least=0)
    sft_chat_template: str | None = flag(
        None, "Chat template: a Jinja file, chatml or plain; the tokenizer's own if unset. Checkpoints keep it."
    )
    sft_tokenizer_prompt_format: str | None = flag(
        None,
        "identity joins the messages' contents as they are. The others mean the tokenizer's own template.",
        choices=["default", "identity", "nemotron-h-aligned", "nemotron-nano-v2"],
    )
    sft_no_packing: bool = flag(False, "Do not pack conversations: give each a sample of its own.")
    sft_skip_bad_lines: bool = flag(False, "Skip and count malformed conversations instead of stopping.")

    @property
    def template(self) -> str | None:
        """The file or the built-in template that the flags name."""
        return self.sft_chat_template or ("identity" if self.sft_tokenizer_prompt_format == "identity" else None)
