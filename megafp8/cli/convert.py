"""`megafp8 convert`: export any checkpoint that megafp8 reads to Hugging Face."""

from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

from megafp8.config import TokenizerConfig
from megafp8.config.flags import Parser, build, flag, flag_fields
from megafp8.config.idle import cases_without_training, idle_among, name_idle_flags


@dataclass(frozen=True)
class Conversion:
    """Conversion."""

    to: str = flag("hf", "The format to write.", choices=["hf"])
    dtype: str | None = flag(
        None, "Round the weights; kept as stored if unset.", choices=["bf16", "fp16", "fp32", "fp8"]
    )
    ckpt_step: int | None = flag(None, "Take this step instead of the latest.", at_least=0)
    max_shard_gb: float = flag(5.0, "Size of a file, unless one tensor is larger.", at_least=1e-9)
    no_tokenizer: bool = flag(False, "Write only the model.")


def main(argv: Sequence[str]) -> None:
    parser = Parser("megafp8 convert", "Export a model. The tokenizer is the checkpoint's, unless flags name one.")
    parser.usage = "%(prog)s SOURCE DEST --to hf [FLAGS]"
    parser.add_path("source", help="Any checkpoint that megafp8 reads, or a name on the Hugging Face Hub.")
    parser.add_path("dest", help="A new or empty folder.")
    parser.add_section(Conversion)
    parser.add_section(TokenizerConfig)
    given = parser.read(argv)
    options = build(Conversion, given)
    tokenizer_fields = " ".join(field.name for field in flag_fields(TokenizerConfig))
    left_out = (options.no_tokenizer, "with --no-tokenizer", tokenizer_fields)
    name_idle_flags(idle_among(given, [left_out, *cases_without_training(given)]))

    from megafp8.formats.detect import chosen_tokenizer, open_checkpoint
    from megafp8.formats.huggingface.export import export

    checkpoint, dest = open_checkpoint(given["source"], options.ckpt_step), Path(given["dest"])
    chosen = None if options.no_tokenizer else chosen_tokenizer(build(TokenizerConfig, given), given, checkpoint)
    tokenizer = chosen[1] if chosen else None
    config = export(checkpoint, tokenizer, dest, options.dtype, round(options.max_shard_gb * 1e9))
    dtype = "FP8" if options.dtype == "fp8" else config["dtype"]
    print(f"Wrote {config['architectures'][0]} in {dtype} to {dest}, from {checkpoint.path}.")
    for note in checkpoint.notes:
        print(f"Note: {note}.")
    if not options.no_tokenizer and not (tokenizer and tokenizer.files()):
        print("It has no tokenizer. To include one, name it with --tokenizer-type and --tokenizer-model.")
