"""`megafp8 generate`: continue a prompt, to see what a checkpoint has learned."""

import itertools
from collections.abc import Sequence
from dataclasses import dataclass

from megafp8.config import TokenizerConfig
from megafp8.config.extension import ExtensionConfig
from megafp8.config.flags import Parser, build, flag
from megafp8.config.idle import cases_without_training, idle_among, name_idle_flags
from megafp8.console import print_verbatim


@dataclass(frozen=True)
class Sampling:
    """Sampling."""

    prompt: str = flag("", "Text to continue. Without any, a new document begins.", may_be_empty=True)
    max_new_tokens: int = flag(64, "Stop after this many tokens, or at the end of the document.", at_least=1)
    temperature: float = flag(0.8, "0 always takes the likeliest token.", at_least=0)
    top_k: int = flag(40, "Choose among this many tokens; 0 for all.", at_least=0)
    seed: int = flag(1234, "Seeds the choices.", at_least=0, below=2**63)
    device: str = flag("auto", "Where to run.", choices=["auto", "cpu", "cuda"])


def main(argv: Sequence[str]) -> None:
    parser = Parser("megafp8 generate", "Continue a prompt. The tokenizer is the checkpoint's, unless flags name one.")
    parser.add_path("checkpoint", help="Any checkpoint that megafp8 reads, or a name on the Hugging Face Hub.")
    parser.add_section(Sampling)
    parser.add_section(TokenizerConfig)
    parser.add_section(ExtensionConfig)
    given = parser.read(argv)
    options = build(Sampling, given)
    greedy = (options.temperature == 0, "with --temperature 0", "top_k seed")
    name_idle_flags(idle_among(given, [greedy, *cases_without_training(given)]))

    import torch

    from megafp8.formats.detect import chosen_tokenizer, no_tokenizer, open_checkpoint
    from megafp8.inference.model import LanguageModel
    from megafp8.parallel.launch import pick_device

    device, checkpoint = pick_device(options.device), open_checkpoint(given["checkpoint"])
    if not (chosen := chosen_tokenizer(build(TokenizerConfig, given), given, checkpoint)):
        raise no_tokenizer(checkpoint)
    tokenizer = chosen[1]
    prompt = tokenizer.encode(options.prompt)
    dtype = torch.bfloat16 if device.type == "cuda" else torch.float32
    model = LanguageModel(checkpoint, dtype, build(ExtensionConfig, given).loaded()).to(device)
    tokens = model.sample(
        prompt or [tokenizer.eod], options.temperature, options.top_k, tokenizer.vocab_size, options.seed
    )
    new = itertools.takewhile(lambda token: token != tokenizer.eod, itertools.islice(tokens, options.max_new_tokens))
    print_verbatim(tokenizer.decode([token for token in (*prompt, *new) if token != tokenizer.bos]))
