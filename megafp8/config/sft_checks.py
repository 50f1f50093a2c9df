"""What --sft needs of the other flags, and which of them it leaves without work."""

from collections.abc import Iterator

from megafp8.config.config import Config


def sft_problems(config: Config) -> Iterator[str]:
    data, sft = config.data, config.sft
    if sft.train_epochs is not None and not data.sft:
        yield "--train-epochs needs --sft. For token files, give --train-tokens, --train-samples or --train-iters."
    if data.sft and data.mock_data:
        yield "--sft reads conversations, and --mock-data has none. Give --data-path FILE."


def sft_cases(config: Config) -> Iterator[tuple[object, str, str]]:
    """As `idle.cases`."""
    is_sft = config.data.sft
    own = "sft_chat_template sft_tokenizer_prompt_format sft_no_packing sft_skip_bad_lines"
    yield config.eval.skip_train, "with --skip-train", "train_epochs"
    yield not is_sft, "without --sft", own
    yield config.sft.sft_chat_template, "--sft-chat-template decides", "sft_tokenizer_prompt_format"
    yield is_sft, "each conversation starts anew", "reset_attention_mask reset_position_ids"
    yield is_sft, "the loss is on the answers", "eod_mask_loss allow_ambiguous_pad_tokens"
    yield is_sft, "each epoch is shuffled anew", "dataloader_type no_data_sharding mid_level_dataset_surplus"
    yield is_sft, "the chat template writes them", "tokenizer_hf_no_include_special_tokens"
