"""Every flag of Megatron is honoured, listed as having no effect, or refused by name."""

import re

import pytest

from megafp8.config.config import Config, sections
from megafp8.config.flags import flag_fields, spelling
from megafp8.config.megatron import table
from megafp8.errors import UserError
from tests.runs import ROOT, config

# Megatron says these change results. Here they ask for what happens anyway, or for what Megatron does not do either.
ALREADY_SO = {"--no-load-rng", "--data-parallel-random-init", "--no-position-embedding", "--openai-gelu"}
BUILT_AFTER_ALL = ("--checkpoint-activations", "--sft")  # The reference would allow refusing them.


def examples(name, row):
    """Lists of words that Megatron would take after the flag."""
    kind = row["type"]
    if kind == "switch":
        return [[]]
    if choices := re.search(r"\{(.*)\}", kind):
        return [[choice] for choice in choices[1].split(",")]
    word = {"--recompute-modules": "mlp", "--exit-signal": "SIGINT", "--activations-checkpoint-method": "block"}.get(
        name, "0.5" if kind.startswith("float") and "window" not in name and "factor" not in name else "8"
    )
    return [[word] * (3 if "(" in kind else 1)]


def fate(parser, name, values):
    """The flag stands before another, which a wrong count of words would swallow or strand."""
    try:
        read = parser.read([name, *values, "--max-non-finite-steps", "7"])
    except UserError as error:
        assert re.match(f"Cannot honour {name}[ :].+|argument {name}: .+ is not built into", str(error)), error
        return "refused"
    assert read.pop("max_non_finite_steps") == 7
    idle = dict(read.pop("idle"))
    assert list(idle) == ([] if read else [name])
    return "idle" if idle else "honoured"


def test_every_flag_has_a_fate_that_suits_its_class(megatron):
    assert len(megatron) > 865
    parser, wrong = Config.parser(), []
    for name, row in megatron.items():
        for values in examples(name, row):
            found = fate(parser, name, values)
            harmless = name in ALREADY_SO or values == [row["default"]]
            allowed = {
                "result": found != "idle" or harmless,
                "refuse": found == "refused" or (found == "honoured" and name in BUILT_AFTER_ALL),
            }.get(row["class"], found != "refused" or name in ("--transformer-impl", "--data-impl"))
            common = row["class"] == "result" and row["tier"] in ("common", "old") and "{" not in row["type"]
            if not allowed or (common and found == "refused"):
                wrong.append((name, values, row["class"], found))
    assert wrong == []


def test_an_idle_flag_takes_as_many_words_as_in_megatron(megatron):
    for name, rule in table("train").rules.items():
        if not rule.refused:
            kind = megatron[name]["type"]
            assert rule.value == ("" if kind == "switch" else "N..." if "(" in kind else "N"), name


def test_defaults_are_megatrons(megatron):
    differing = {}
    for field in (field for section in sections().values() for field in flag_fields(section)):
        theirs = megatron.get(spelling(field.name), {}).get("default", "unset")
        if theirs not in ("unset", "off", "[]") and field.default is not None:
            if field.default != (theirs if isinstance(field.default, str) else float(theirs)):
                differing[field.name] = field.default, theirs
        elif theirs == "off":
            assert field.default is False, field.name
    assert differing == {}


def test_the_table_has_no_entry_twice_and_none_that_a_section_defines():
    text = (ROOT / "megafp8/config/megatron.toml").read_text()
    train, preprocess = table("train"), table("preprocess")
    assert [name for name in Config.parser().defined if train.rule(name) or name in train.renamed] == []
    listed = [entry.partition("=")[0] for flags in re.findall(r'flags = "+([^"]+)', text) for entry in flags.split()]
    assert sorted(listed) == sorted(train.rules | preprocess.rules)


def test_every_defined_flag_is_read():
    always_on = {"exit_signal_handler", "check_for_spiky_loss"}
    checks = ("idle.py", "checks.py", "layout_checks.py")
    source = "".join(path.read_text() for path in (ROOT / "megafp8").rglob("*.py") if path.name not in checks)
    read = set(re.findall(r'\.(\w+)|", "(\w+)"\)', source))
    names = {field.name for section in sections().values() for field in flag_fields(section)}
    assert names - {attribute or source for attribute, source in read} <= always_on | {"use_precision_aware_optimizer"}


@pytest.mark.parametrize(
    ("old", "new"),
    [
        ("--use-rotary-position-embeddings --position-embedding-type none", "--position-embedding-type rope"),
        ("--num-key-value-heads 2", "--group-query-attention --num-query-groups 2"),
        ("--num-key-value-heads=2", "--group-query-attention --num-query-groups 2"),
        ("--fp8-e4m3 --fp8-hybrid", "--fp8-format hybrid"),
        ("--fp8-hybrid --fp8-format e4m3", "--fp8-format e4m3"),
        ("--recompute-activations", "--recompute-granularity selective"),
        ("--checkpoint-activations --checkpoint-num-layers 2", "--recompute-granularity full --recompute-num-layers 2"),
        ("--activations-checkpoint-method block", "--recompute-granularity full --recompute-method block"),
        ("--no-pad-vocab-size", "--make-vocab-size-divisible-by 1"),
        ("--layernorm-epsilon 0.1 --encoder-seq-length 8", "--norm-epsilon 0.1 --seq-length 8"),
    ],
)
def test_an_old_spelling_means_the_new_one(old, new):
    assert config(old) == config(new)


@pytest.mark.parametrize(
    "flags",
    [
        "--num-experts 0",
        "--expert-model-parallel-size=1",
        "--glu-linear-offset 0.0",
        "--optimizer sgd --optimizer adam",
        "--data-impl mmap",
        "--transformer-impl local",
        "--local-rank=1",
    ],
)
def test_a_value_that_asks_for_what_runs_anyway_is_accepted(flags):
    assert [name for name, _ in config(flags).idle] == [re.match(r"[\w-]+", flags)[0]]


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        ("--optimizer adam --optimizer sgd", "Cannot honour --optimizer sgd: the optimizer is AdamW"),
        ("--num-experts 8 --moe-router-topk 2 --moe-grouped-gemm", "8, --moe-router-topk, --moe-grouped-gemm: only"),
        ("--batch-size 4", "it is now --micro-batch-size"),
        ("--position-embedding-type yarn", "yarn is not built into megafp8, which has learned_absolute, rope, none"),
        ("--num-layer 2", "Unknown flag --num-layer. Did you mean --num-layers?"),
        ("--overlap-grad-reduc", "Did you mean --overlap-grad-reduce?"),
        ("--fp8-hybird", "Did you mean --fp8-hybrid?"),
        ("--num_layers 2", "Did you mean --num-layers?"),
        ("--laod a", "Did you mean --load?"),
        ("--zzzzzzzz", "See --help"),
        ("--settings a", "See --help"),
        ("--num-expert 8", "See --help"),
        ("--no-swiglu", "See --help"),
        ("--checkpoint-interval 5", "See --help"),
        ("--manual-gc 5", "No flag takes the words '5'"),
        ("--fp8-hybrid=yes", "--fp8-format"),
        ("--num-workers", "expected 1 argument"),
        ("-- --manual-gc", "--manual-gc"),
        ("--num-layers 2.5", "not a whole number"),
        ("--lr nan", "not a finite number"),
        ("--hidden-dropout 1", "must be below 1"),
        ("--seed 0", "must be at least 1"),
    ],
)
def test_a_bad_flag_is_named(flags, message):
    with pytest.raises(UserError, match=re.escape(message)):
        config(flags)


def test_one_message_has_every_unknown_and_refused_flag():
    with pytest.raises(UserError, match=r"(?s)--hiden-size.*--qk-l2-norm.*--use-mup"):
        config("--qk-l2-norm --hiden-size 4 --use-mup")
