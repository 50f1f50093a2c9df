"""`megafp8 convert`: export any checkpoint that megafp8 reads, to Hugging Face or to Megatron."""

from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

from megafp8.config import TokenizerConfig
from megafp8.config.flags import Parser, build, field_names, flag
from megafp8.config.idle import cases_without_training, idle_among, name_idle_flags
from megafp8.console import print_command
from megafp8.errors import UserError


@dataclass(frozen=True)
class Conversion:
    """Conversion."""

    to: str = flag("hf", "The format to write.", choices=["hf", "megatron"])
    dtype: str | None = flag(
        None, "Type of the exported weights; as stored if unset.", choices=["bf16", "fp16", "fp32", "fp8"]
    )
    bf16_layers: tuple[str, ...] = flag(
        (), "Linear layers that --dtype fp8 leaves in BF16; those of the source's run if unset.", may_be_empty=True
    )
    ckpt_step: int | None = flag(None, "Take this step instead of the latest.", at_least=0)
    max_shard_gb: float = flag(5.0, "Largest size of a shard file, unless one tensor is larger.", at_least=1e-9)
    no_tokenizer: bool = flag(False, "Write only the model, without its tokenizer.")


@dataclass(frozen=True)
class MegatronRun:
    """The optimizer, for --to megatron."""

    no_load_optim: bool = flag(False, "With --to megatron, leave out the optimizer's state.")
    use_distributed_optimizer: bool | None = flag(
        None, "Write the state for Megatron's distributed optimizer; as in the source's run if unset.", negatable=True
    )
    expert_model_parallel_size: int | None = flag(
        None,
        "Write the optimizer's state for a run with this EP, where all above 1 are alike; the source's if unset.",
        at_least=1,
    )
    adam_beta1: float | None = flag(
        None, "Adam's beta1, which Megatron takes from the export; the run's if unset.", at_least=0, below=1
    )
    adam_beta2: float | None = flag(None, "Adam's beta2, likewise; the run's if unset.", at_least=0, below=1)
    adam_eps: float | None = flag(None, "Adam's epsilon, likewise; the run's if unset.", at_least=1e-30)


def make_parser() -> Parser:
    parser = Parser("megafp8 convert", "Export a model. The tokenizer is the checkpoint's, unless flags name one.")
    parser.usage = "%(prog)s SOURCE DEST --to hf|megatron [FLAGS]"
    parser.add_path("source", help="Any checkpoint that megafp8 reads, or a name on the Hugging Face Hub.")
    parser.add_path("dest", help="A new or empty folder.")
    for section in Conversion, MegatronRun, TokenizerConfig:
        parser.add_section(section)
    return parser


def main(argv: Sequence[str]) -> None:
    given = make_parser().read(argv)
    options = build(Conversion, given)
    if options.to == "megatron" and options.dtype == "fp8":
        raise UserError("--dtype fp8 is for --to hf. Megatron casts 16- or 32-bit weights to FP8 itself, so drop it.")
    run = {name: given[name] for name in field_names(MegatronRun) if name in given}
    cases = [
        (options.no_tokenizer, "with --no-tokenizer", " ".join(field_names(TokenizerConfig))),
        (options.dtype != "fp8", "without --dtype fp8", "bf16_layers"),
        (options.to == "hf", "with --to hf", " ".join(run)),
        (bool(run.get("no_load_optim")), "with --no-load-optim", " ".join(run.keys() - {"no_load_optim"})),
    ]
    name_idle_flags(idle_among(given, [*cases, *cases_without_training(given, uses_pad_id=options.to == "megatron")]))

    from megafp8.formats.detect import chosen_tokenizer, open_checkpoint

    checkpoint, dest = open_checkpoint(given["source"], options.ckpt_step), Path(given["dest"])
    chosen = None if options.no_tokenizer else chosen_tokenizer(build(TokenizerConfig, given), given, checkpoint)
    tokenizer, file_bytes = chosen[1] if chosen else None, round(options.max_shard_gb * 1e9)
    notes = list(checkpoint.notes)
    if options.to == "megatron" and "expert_model_parallel_size" in run and not checkpoint.model.num_experts:
        notes.append("--expert-model-parallel-size has no effect on a dense model")
    if options.to == "hf":
        from megafp8.formats.huggingface.export import export as to_hf

        bf16_layers = given.get("bf16_layers", (checkpoint.flags or {}).get("bf16_layers", ()))
        config = to_hf(checkpoint, tokenizer, dest, options.dtype, file_bytes, bf16_layers)
        if options.dtype == "fp8" and bf16_layers:
            notes.append(f"the layers of --bf16-layers {' '.join(bf16_layers)} stay in BF16")
        dtype = "FP8" if options.dtype == "fp8" else config["dtype"]
        print(f"Wrote {config['architectures'][0]} in {dtype} to {dest}, from {checkpoint.path}.")
        has_tokenizer = bool(tokenizer and tokenizer.files())
    else:
        from megafp8.formats.megatron.export import export as to_megatron

        exported = to_megatron(checkpoint, chosen, dest, options.dtype, file_bytes, run)
        print(f"Wrote {exported.contents} to {dest}, from {checkpoint.path}. Megatron's flags for it:")
        print_command(f"  {exported.flags}")
        notes += exported.notes
        has_tokenizer = tokenizer is not None
    for note in notes:
        print(f"Note: {note}.")
    if not options.no_tokenizer and not has_tokenizer:
        print("It has no tokenizer. To include one, name it with --tokenizer-type and --tokenizer-model.")
