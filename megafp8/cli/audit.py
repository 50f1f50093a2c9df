"""`megafp8 audit`: measure what FP8 does to a checkpoint's loss and gradients, and recommend flags."""

import os
import shlex
from collections.abc import Sequence
from typing import Any

from megafp8.config import TokenizerConfig
from megafp8.config.extension import ExtensionConfig
from megafp8.config.flags import Parser, build, field_names
from megafp8.config.idle import cases_without_training, idle_among, name_idle_flags
from megafp8.console import print_json, table_lines
from megafp8.errors import UserError
from megafp8.inference.flags import AuditConfig, Casting
from megafp8.preprocess.documents import InputConfig

SHOWN_LAYERS = 6
_PRODUCTS = "output", "input_gradient", "weight_gradient"


def make_parser() -> Parser:
    parser = Parser("megafp8 audit", "Take the same microbatches in FP8 and in BF16, and compare their gradients.")
    parser.usage = "%(prog)s CHECKPOINT (--input FILE... | --data-path PREFIX) [FLAGS]"
    parser.add_path("checkpoint", help="Any checkpoint that megafp8 reads, or a name on the Hugging Face Hub.")
    for section in (AuditConfig, Casting, InputConfig, TokenizerConfig, ExtensionConfig):
        parser.add_section(section)
    return parser


def main(argv: Sequence[str]) -> None:
    given = _read_flags(argv)
    options = build(AuditConfig, given)

    from megafp8.inference.audit.command import Audit

    results = Audit(
        source=given["checkpoint"],
        options=options,
        text=build(InputConfig, given),
        tokenizer=build(TokenizerConfig, given),
        given=given,
        extension=build(ExtensionConfig, given).loaded(),
    ).run()
    if results and options.json:
        print_json(results)
    elif results:
        print("\n\n".join("\n".join(part(results)) for part in (_recipe_lines, _layer_lines, _advice_lines)))


def _read_flags(argv: Sequence[str]) -> dict[str, Any]:
    given = make_parser().read(argv)
    if ("input" in given) == ("data_path" in given):
        raise UserError("Say what to take through the model with one of --input and --data-path.")
    cases = [
        ("input" not in given, "without --input", " ".join(field_names(InputConfig))),
        ("input" not in given, "without --input", " ".join(field_names(TokenizerConfig))),
        *cases_without_training(given),
    ]
    if os.environ.get("RANK", "0") == "0":
        name_idle_flags(idle_among(given, cases))
    return given


def _recipe_lines(results: dict[str, Any]) -> list[str]:
    sizes = "{microbatches} x {micro_batch_size} x {seq_length:,} tokens".format(**results)
    rows = [("recipe", "loss gap", "gradient error", "at worst", "in")]
    for recipe, trial in results["recipes"].items():
        worst = max(trial["errors"], key=trial["errors"].get)
        rows.append(
            (recipe, f"{trial['loss_gap']:+.4f}", f"{trial['error']:.3f}", f"{trial['errors'][worst]:.3f}", worst)
        )
    return [f"FP8 against BF16, whose loss is {results['bf16_loss']:.4f} on {sizes}:", *table_lines(rows, "right")]


def _layer_lines(results: dict[str, Any]) -> list[str]:
    layers, blamed = results["layers"], results["blamed"]
    shown = sorted(layers, key=lambda name: max(layers[name][each] for each in _PRODUCTS), reverse=True)[:SHOWN_LAYERS]
    rows: list[Sequence[str]] = [("layer", "output", "input gradient", "weight gradient", "noise share", "outlier")]
    for name in shown:
        errors = (f"{layers[name][each]:.3f}" for each in _PRODUCTS)
        rows.append((name, *errors, f"{layers[name]['noise_share']:.1%}", f"{layers[name]['outlier']:,.0f}x"))
    widest = max(layers, key=lambda name: layers[name]["outlier"])
    return [
        f"The layers that make the largest errors of their own, under {shlex.join(results['flags'])}:",
        *table_lines(rows, "right"),
        f"More than rounding: {', '.join(blamed)}." if blamed else "No layer's own error is more than rounding.",
        f"The largest outlier is in the input of {widest}: {layers[widest]['outlier']:,.0f} times the other channels.",
    ]


def _advice_lines(results: dict[str, Any]) -> list[str]:
    from megafp8.model.sketch import HARMLESS_ERROR

    before, after = results, results["advised"]
    if after:
        errors = f"the gradient error from {before['error']:.3f} to {after['error']:.3f}"
        gaps = f"the loss gap from {before['loss_gap']:+.4f} to {after['loss_gap']:+.4f}"
        return [f"These flags take {errors}, and {gaps}.", f"Recommended: {shlex.join(results['advice'])}"]
    if before["error"] > HARMLESS_ERROR:
        return ["The error is large, but no flag that was tried takes much of it away.", "Recommended: no change."]
    return ["Recommended: no change."]
