"""`megafp8 generate`: continue a prompt, to see what a checkpoint has learned."""

import itertools
from collections.abc import Sequence
from dataclasses import dataclass

from megafp8.config import TokenizerConfig
from megafp8.config.extension import ExtensionConfig
from megafp8.config.flags import Parser, build, flag
from megafp8.config.idle import cases_without_training, idle_among, name_idle_flags
from megafp8.console import print_verbatim, remark_notes
from megafp8.errors import UserError
from megafp8.inference.flags import LoadingConfig


@dataclass(frozen=True)
class Sampling:
    """Sampling."""

    prompt: str = flag("", "Text to continue. Without any, a new document begins.", may_be_empty=True)
    max_new_tokens: int = flag(64, "Stop after this many tokens, or at the end of the document.", at_least=1)
    temperature: float = flag(0.8, "Sampling temperature; 0 is greedy decoding.", at_least=0)
    top_k: int = flag(40, "Sample among the N likeliest tokens; 0 for all.", at_least=0)
    seed: int = flag(1234, "Seeds the sampling.", at_least=0, below=2**63)


@dataclass(frozen=True)
class Chat:
    """Conversation."""

    chat: bool = flag(False, "Put the prompt to the model as a user's message, and print only its answer.")
    system: str | None = flag(None, "With --chat, a system message to put before the prompt.", may_be_empty=True)
    chat_template: str | None = flag(
        None, "With --chat, a Jinja file to use in place of the tokenizer's template.", path=True
    )

    def messages(self, prompt: str) -> list[dict[str, str]]:
        system = [] if self.system is None else [{"role": "system", "content": self.system}]
        return [*system, {"role": "user", "content": prompt}]


def make_parser() -> Parser:
    parser = Parser("megafp8 generate", "Continue a prompt. The tokenizer is the checkpoint's, unless flags name one.")
    parser.usage = "%(prog)s CHECKPOINT [--prompt TEXT] [FLAGS]"
    parser.add_path("checkpoint", help="Any checkpoint that megafp8 reads, or a name on the Hugging Face Hub.")
    for section in (Sampling, Chat, LoadingConfig, TokenizerConfig, ExtensionConfig):
        parser.add_section(section)
    return parser


def main(argv: Sequence[str]) -> None:
    given = make_parser().read(argv)
    options, chat, loading = build(Sampling, given), build(Chat, given), build(LoadingConfig, given)
    greedy = (options.temperature == 0, "with --temperature 0", "top_k seed")
    plain = (not chat.chat, "without --chat", "system chat_template")
    name_idle_flags(idle_among(given, [greedy, plain, *cases_without_training(given)]))
    if chat.chat and not options.prompt:
        raise UserError("--chat needs a message to answer. Give it as --prompt TEXT.")

    from megafp8.formats.detect import chosen_tokenizer, no_tokenizer, open_checkpoint
    from megafp8.inference.model import LanguageModel
    from megafp8.model.runtime import DTYPES
    from megafp8.parallel.launch import pick_device
    from megafp8.tokenizer.chat import ChatTemplate

    device, checkpoint = pick_device(loading.device), open_checkpoint(given["checkpoint"], loading.ckpt_step)
    remark_notes(checkpoint.notes)
    if not (chosen := chosen_tokenizer(build(TokenizerConfig, given), given, checkpoint)):
        raise no_tokenizer(checkpoint)
    tokenizer = chosen[1]
    if chat.chat:
        template = ChatTemplate.of(tokenizer, chat.chat_template)
        prompt, stops = template.prompt_ids(chat.messages(options.prompt)), template.stop_ids | tokenizer.stop_ids
    else:
        prompt, stops = tokenizer.encode(options.prompt), tokenizer.stop_ids
    dtype = DTYPES[loading.dtype_on(device.type)]
    model = LanguageModel(checkpoint, dtype, build(ExtensionConfig, given).loaded()).to(device)
    tokens = model.sample(
        prompt or [tokenizer.eod], options.temperature, options.top_k, tokenizer.vocab_size, options.seed
    )
    new = list(itertools.takewhile(lambda token: token not in stops, itertools.islice(tokens, options.max_new_tokens)))
    shown = new if chat.chat else [*prompt, *new]
    print_verbatim(tokenizer.decode([token for token in shown if token != tokenizer.bos]))
