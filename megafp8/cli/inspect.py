"""`megafp8 inspect`: say what a checkpoint or a dataset is, and check it."""

import json
import os
from collections.abc import Sequence
from dataclasses import dataclass

from megafp8.config.flags import Parser, build, flag
from megafp8.config.idle import idle_among, name_idle_flags
from megafp8.console import table_lines
from megafp8.data import indexed
from megafp8.printable import short_field


@dataclass(frozen=True)
class Inspection:
    """Inspection."""

    verify: bool = flag(False, "Read everything, and check each checksum or offset.")
    tensors: bool = flag(False, "List a checkpoint's weights, with their types and shapes.")
    ckpt_step: int | None = flag(None, "Take this step instead of the latest.", at_least=0)
    json: bool = flag(False, "Print one JSON object.")


def make_parser() -> Parser:
    parser = Parser("megafp8 inspect", "Describe a checkpoint or a dataset.")
    parser.usage = "%(prog)s PATH [FLAGS]"
    parser.add_path("path", help="Any checkpoint that megafp8 reads, or a dataset's prefix, .bin or .idx file.")
    parser.add_section(Inspection)
    return parser


def main(argv: Sequence[str]) -> None:
    given = make_parser().read(argv)
    options = build(Inspection, given)
    if prefix := _dataset_prefix(given["path"]):
        name_idle_flags(idle_among(given, [(True, "for a dataset", "tensors ckpt_step")]))
        facts = {"format": "Megatron dataset", "path": prefix, **indexed.describe(prefix, options.verify)}
        if options.verify:
            facts["verified"] = "every offset and document boundary"
    else:
        from megafp8.checkpoint.describe import describe  # Only a checkpoint needs torch.
        from megafp8.formats.detect import open_checkpoint

        facts = describe(open_checkpoint(given["path"], options.ckpt_step), options.verify, options.tensors)
    if options.json:
        print(json.dumps(facts))
    else:
        rows = [(key.replace("_", " "), _text(value)) for key, value in facts.items()]
        print("\n".join(table_lines(rows, justify="left")))


def _dataset_prefix(path: str) -> str | None:
    if os.path.isdir(path):
        return None
    prefix = path[:-4] if path.endswith((".bin", ".idx")) else path
    # A lone .bin may be a model's weights, so it counts only when it is named by its prefix.
    return prefix if os.path.isfile(f"{prefix}.idx") or os.path.isfile(f"{path}.bin") else None


def _text(value: object) -> str:
    if isinstance(value, dict):
        return "\n".join(short_field(f"{key}: {each}") for key, each in value.items())
    if isinstance(value, list):
        return short_field(", ".join(map(str, value)))
    return f"{value:,}" if isinstance(value, int) else short_field(str(value))
