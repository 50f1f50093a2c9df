"""`megafp8 eval`: score a checkpoint on text, on token files or on lm-eval's tasks."""

import math
import os
from collections.abc import Sequence
from typing import Any

from megafp8.config import TokenizerConfig
from megafp8.config.extension import ExtensionConfig
from megafp8.config.flags import Parser, build, field_names, spelling
from megafp8.config.idle import cases_without_training, idle_among, name_idle_flags
from megafp8.console import print_json, table_lines, warn_alone
from megafp8.errors import UserError
from megafp8.inference.flags import LoadingConfig, ScoringConfig, TaskConfig
from megafp8.preprocess.documents import InputConfig

_LOSS_ROWS = {  # The label and the format of each result.
    "lm_loss": ("lm loss", ".4f"),
    "perplexity": ("perplexity", ",.3f"),
    "bits_per_byte": ("bits per byte", ".4f"),
    "tokens": ("tokens", ","),
    "documents": ("documents", ","),
    "seq_length": ("sequence length", ","),
}


def make_parser() -> Parser:
    parser = Parser("megafp8 eval", "Score a model. The tokenizer is the checkpoint's, unless flags name one.")
    parser.usage = "%(prog)s CHECKPOINT (--input FILE... | --data-path PREFIX | --tasks NAME...) [FLAGS]"
    parser.add_path("checkpoint", help="Any checkpoint that megafp8 reads, or a name on the Hugging Face Hub.")
    for section in (ScoringConfig, InputConfig, TaskConfig, LoadingConfig, TokenizerConfig, ExtensionConfig):
        parser.add_section(section)
    return parser


def main(argv: Sequence[str]) -> None:
    given = _read_flags(argv)
    scoring = build(ScoringConfig, given)

    from megafp8.inference.evaluation import Evaluation

    results = Evaluation(
        source=given["checkpoint"],
        loading=build(LoadingConfig, given),
        scoring=scoring,
        text=build(InputConfig, given),
        tasks=build(TaskConfig, given),
        tokenizer=build(TokenizerConfig, given),
        given=given,
        extension=build(ExtensionConfig, given).loaded(),
    ).run()
    if results is None:
        return
    if not math.isfinite(results.get("lm_loss", 0)):
        warn_alone("The loss is not finite. The weights have diverged, or --dtype fp16 is too narrow for them.")
    if scoring.json:
        print_json(results)
    else:
        print("\n".join(_task_lines(results) if "tasks" in results else _loss_lines(results)))


def _read_flags(argv: Sequence[str]) -> dict[str, Any]:
    given = make_parser().read(argv)
    sources = [spelling(name) for name in ("input", "data_path", "tasks") if name in given]
    if len(sources) != 1:
        found = f", not {' and '.join(sources)}" if sources else ""
        raise UserError(f"Say what to score with one of --input, --data-path and --tasks{found}.")
    cases = [
        ("input" not in given, "without --input", " ".join(field_names(InputConfig))),
        ("tasks" not in given, "without --tasks", " ".join(field_names(TaskConfig))),
        ("json" not in given, "without --json", "log_samples"),
        *cases_without_training(given, uses_pad_id="tasks" in given),
    ]
    if os.environ.get("RANK", "0") == "0":
        name_idle_flags(idle_among(given, cases))
    return given


def _loss_lines(results: dict[str, Any]) -> list[str]:
    known = {name: row for name, row in _LOSS_ROWS.items() if results[name] is not None}
    return table_lines([(label, format(results[name], form)) for name, (label, form) in known.items()], "right")


def _task_lines(results: dict[str, Any]) -> list[str]:
    """The harness names a value `METRIC,FILTER`, and its standard error `METRIC_stderr,FILTER`."""
    rows = [("task", "examples", "metric", "value", "standard error")]
    for task, values in results["tasks"].items():
        examples = str(results["num_fewshot"].get(task, ""))
        for key, value in values.items():
            metric, comma, chosen_filter = key.partition(",")
            if comma and not metric.endswith("_stderr"):
                name = metric if chosen_filter == "none" else f"{metric} ({chosen_filter})"
                error = values.get(f"{metric}_stderr,{chosen_filter}")
                shown = f"{value:.4f}" if isinstance(value, float) else str(value)
                rows.append((task, examples, name, shown, f"{error:.4f}" if isinstance(error, float) else ""))
    return table_lines(rows, "left")
