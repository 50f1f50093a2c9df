"""Every flag of Megatron is honoured, listed as having no effect, or refused by name."""

import re

import pytest

from megafp8.config.config import Config, sections
from megafp8.config.flags import flag_fields, spelling
from megafp8.config.megatron import table
from megafp8.errors import UserError
from tests.runs import ROOT, config

# Megatron says these change results. Here they ask for what happens anyway, or for what Megatron does not do either.
ALREADY_SO = """--no-load-rng --data-parallel-random-init --no-position-embedding --openai-gelu --enable-experimental
    --load-main-params-from-ckpt"""
BUILT_AFTER_ALL = (
    "--checkpoint-activations",
    "--sft",
    "--fim-",
    "--rotary-scaling-factor",
    "--mscale",
    "--muon-",
)  # The reference would allow refusing them.
# What turns on a feature that is not built, and the names of the settings that Megatron reads only under it.
FEATURES = {
    "--multi-latent-attention": r".*lora-rank|(qk|v)-.*head-dim|.*mla-",
    "--experimental-attention-variant dsa": r"(no-|disable-)?(dsa|linear|mamba|gdp)-",
    "--enable-mhc-connections": "mhc-",
    "--qk-clip": "qk-clip-",
    "--use-mup": "mup-",
    "--mtp-num-layers 1": r"mtp-(?!num-layers|hybrid)",
    "--logits-load-dir a": r"logits-(save|load)-(?!dir)",
    "--perform-rl-step": r"(no-)?(rl|grpo|langrl|refit)-",
    "--optimizer lion": r"(sgd|lion)-|muon-use-syrk",
    "--fp4-format e2m1": r"fp4-(?!format)|fp8-quantizer|kitchen-attention",
    "--data-path s3://a/b": r"object-storage|.*-msc",
    "--error-injection-rate 1": r"error-injection-type|fault-injector-(?!.*ranks)",
    "--ckpt-convert-format torch": r"ckpt-convert-(?!format)",
    "--batch-invariant-mode": "batch-invariant-backend",
}
# The parser takes these. What becomes of them depends on --num-experts, and test_expert_flags.py has that.
OF_EXPERTS = r"num-experts|moe-(?!use-upcycling)|expert-|(overlap|gtp|save)-.*expert|ep-overlap|high-priority-a2a"
# These are for Megatron's other programs, or for speed. Its pretrain_gpt.py computes the same without them.
OTHER_USES = r"""(no-)?inference-|.*prefill|flash-decode|max-tokens-to-oom|use-legacy-static|num-speculative|onnx-safe
    |use-same-sampling|.*cuda-graph|use-grouped-gemm|ft-num-warmup|chat-template|.*bert-|decoder-seq|relative-att|mrope
    |sample-rate|mask-|short-seq|ict-|biencoder|retriever|indexer|(titles|evidence|block)-data|embedding-path|query-in
    |use-one-sent|num-classes|num-channels|img-|patch-dim|.*class.*-fraction|head-lr|iter-per-epoch|vision-.*-type
    |swin-|dino-"""
# Flags of releases 0.4 to 0.19 that 0.20 no longer has, and ModelOpt's.
OLDER = {
    "honoured": "--muon-use-nesterov; --use-custom-fsdp",
    "idle": """--legacy-tokenizer; --tokenizer-hf-use-fast; --tokenizer-hf-include-special-tokens; --delay-param-gather;
        --enable-one-logger; --one-logger-entity team; --standalone-embedding-stage; --s3-cache-path a;
        --keep-fp8-transpose-cache-when-using-custom-fsdp; --no-stream-ckpt-dequant; --disable-stream-ckpt-dequant;
        --encoder-pipeline-model-parallel-size 0; --encoder-tensor-model-parallel-size 0; --hybrid-mlp-ratio 0.0;
        --hybrid-attention-ratio 0; --disable-chunked-prefill; --retro-num-neighbors 2; --retro-return-doc-ids;
        --langrl-external-server; --no-langrl-external-server; --moe-extended-tp;
        --export-te-mcore-model; --export-legacy-megatron; --export-model-type GPTModel; --export-quant-cfg None;
        --export-kv-cache-quant none; --export-force-local-attention; --modelopt-enabled; --finetune-data-split a""",
    "refused": """--renormalize-blend-weights; --tiktoken-special-tokens <unk> <s>; --retro-add-retriever;
        --retro-project-dir a; --retro-workdir a; --encoder-pipeline-model-parallel-size 1; --hybrid-mlp-ratio 0.5;
        --pipeline-model-parallel-split-rank 1; --linear-attention-type gated_delta_net; --export-kd-cfg a;
        --export-kd-teacher-load a; --export-model-type MambaModel; --export-quant-cfg fp8; --export-qk-l2-norm;
        --export-offline-model; --enable-gpt-oss; --finetune-hf-dataset a""",
}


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
    wakes_it = {"--fp8-recipe": ["--fp8-format=hybrid"], "--sft-tokenizer-prompt-format": ["--sft"]}.get(name, [])
    if name.startswith("--muon-"):
        wakes_it = ["--optimizer=muon", "--tensor-model-parallel-size=2"]
    try:
        read = parser.read([*wakes_it, name, *values, "--max-non-finite-steps", "7"])
    except UserError as error:
        assert re.match(f"Cannot honour {name}[ :].+|argument {name}: .+ is not built into", str(error)), error
        return "refused"
    assert read.pop("max_non_finite_steps") == 7
    if name.startswith("--muon-"):
        del read["optimizer"], read["tensor_model_parallel_size"]
    idle = dict(read.pop("idle"))
    assert list(idle) == ([] if read else [name])
    return "idle" if idle else "honoured"


def has_no_work(name):
    return any(re.match(pattern, name[2:], re.VERBOSE) for pattern in [*FEATURES.values(), OTHER_USES])


@pytest.mark.parametrize("flags", FEATURES)
def test_a_feature_whose_settings_are_passed_over_is_refused(flags):
    with pytest.raises(UserError, match=flags.split()[0]):
        config(flags)


@pytest.mark.parametrize("expected", OLDER)
def test_the_flags_of_older_releases_have_their_fates(expected):
    parser = Config.parser()
    for name, *values in map(str.split, OLDER[expected].split(";")):
        assert fate(parser, name, values) == expected, name


def test_every_flag_has_a_fate_that_suits_its_class(megatron):
    assert len(megatron) > 865
    parser, wrong = Config.parser(), []
    for name, row in megatron.items():
        if re.match(OF_EXPERTS, name[2:]):
            continue
        for values in examples(name, row):
            found = fate(parser, name, values)
            harmless = name in ALREADY_SO.split() or values == [row["default"]]
            allowed = {
                "result": found != "idle" or harmless,
                "refuse": found == "refused" or (found == "honoured" and name.startswith(BUILT_AFTER_ALL)),
            }.get(row["class"], found != "refused" or name in ("--transformer-impl", "--data-impl"))
            if row["class"] in ("result", "refuse") and (
                has_no_work(name) or [name, *values] == ["--rope-type", "rope"]
            ):
                allowed = found == "idle"
            common = row["class"] == "result" and row["tier"] in ("common", "old") and "{" not in row["type"]
            if not allowed or (common and found == "refused"):
                wrong.append((name, values, row["class"], found))
    assert wrong == []


def test_an_idle_flag_takes_as_many_words_as_in_megatron(megatron):
    for name, rule in table("train").rules.items():
        if not rule.refused and name in megatron:
            kind = megatron[name]["type"]
            assert rule.syntax.get("nargs") == (None if kind == "switch" else "*" if "(" in kind else 1), name


def test_defaults_are_megatrons(megatron):
    differing = {}
    for field in (field for section in sections().values() for field in flag_fields(section)):
        theirs = megatron.get(spelling(field.name), {}).get("default", "unset")
        if theirs not in ("unset", "off", "[]") and field.default is not None:
            if field.default != (theirs if isinstance(field.default, str) else float(theirs)):
                differing[field.name] = field.default, theirs
        elif theirs == "off" and f"--no-{spelling(field.name)[2:]}" not in megatron:  # Else both switches are off.
            assert field.default is False, field.name
    assert differing == {}


def test_the_table_has_no_entry_twice_and_none_that_a_section_defines():
    text = (ROOT / "megafp8/config/megatron.toml").read_text()
    train, preprocess = table("train"), table("preprocess")
    others = [train.rules[name] for name in ("--muon-*", "--moe-*", "--expert-*")]  # The flags beside ours.
    ruled = [name for name in Config.parser().defined if train.rule(name) not in (None, *others)]
    assert ruled + [name for name in Config.parser().defined if name in train.renamed] == []
    listed = [entry.partition("=")[0] for flags in re.findall(r'flags = "+([^"]+)', text) for entry in flags.split()]
    assert sorted(listed) == sorted(train.rules | preprocess.rules)


def test_every_defined_flag_is_read():
    always_on = {"muon_scalar_optimizer", "exit_signal_handler", "check_for_spiky_loss"}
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
        ("--wandb-name run", "--wandb-exp-name run"),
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
        "--glu-linear-offset 0.0",
        "--main-params-dtype fp16 --main-params-dtype fp32",
        "--data-impl mmap",
        "--transformer-impl local",
        "--local-rank=1",
        "--moe-aux-loss-coeff 1e-2 1e-3",
        "--rope-type rope",
    ],
)
def test_a_value_that_asks_for_what_runs_anyway_is_accepted(flags):
    assert [name for name, _ in config(flags).idle] == [re.match(r"[\w-]+", flags)[0]]


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        ("--optimizer adam --optimizer sgd", "--optimizer: sgd is not built into megafp8, which has adam, muon"),
        ("--num-experts 8 --moe-use-upcycling --ep-size 2", "--moe-use-upcycling, --ep-size: a dense model is not"),
        ("--batch-size 4", "it is now --micro-batch-size"),
        ("--position-embedding-type mrope", "mrope is not built into megafp8, which has learned_absolute, rope, yarn"),
        ("--num-layer 2", "Unknown flag --num-layer. Did you mean --num-layers?"),
        ("--overlap-grad-reduc", "Did you mean --overlap-grad-reduce?"),
        ("--fp8-hybird", "Did you mean --fp8-hybrid?"),
        ("--num_layers 2", "Did you mean --num-layers?"),
        ("--laod a", "Did you mean --load?"),
        ("--zzzzzzzz", "See --help"),
        ("--settings a", "See --help"),
        ("--multi-latent-attentio", "See --help"),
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
