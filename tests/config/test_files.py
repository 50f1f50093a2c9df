"""A file of flags means what the same command line would, however it was saved."""

import json
import re
import typing
from pathlib import Path

import pytest

from megafp8.config import Config
from megafp8.config.checks import checked
from megafp8.config.config import sections
from megafp8.config.flags import flag_fields, spelling
from megafp8.config.limits import MAX_CONFIG_BYTES
from megafp8.config.megatron import table
from megafp8.config.saved import flags_text
from megafp8.errors import UserError
from tests.runs import ROOT, config

YAML = """# A run
lr: 3e-4  # The peak.
bf16: true
wandb-exp-name: café
data-path:
  - 0.7
  - web
  - 0.3
  - code
"""
TOML = '# A run\nlr = 3e-4\nbf16 = true\nwandb-exp-name = "café"\ndata-path = [0.7, "web", 0.3, "code"]\n'
TYPED = "--lr 3e-4 --bf16 --wandb-exp-name café --data-path 0.7 web 0.3 code"


@pytest.fixture(autouse=True)
def in_an_empty_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def from_file(text, *flags, name="run.yaml", encoding="utf-8"):
    Path(name).write_bytes(text.encode(encoding))
    return config("--config", name, *flags)


@pytest.mark.parametrize(("name", "text"), [("run.yaml", YAML), ("run.toml", TOML)])
@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
@pytest.mark.parametrize("line_end", ["\n", "\r\n"])
def test_a_file_is_read_however_it_was_saved(name, text, encoding, line_end):
    assert from_file(text.replace("\n", line_end), name=name, encoding=encoding) == config(TYPED)


@pytest.mark.parametrize(
    ("text", "typed"),
    [
        (YAML.replace("  ", "\t").replace(": ", ":\t"), TYPED),
        (f"---\n{YAML}---\n", TYPED),
        (json.dumps({"lr": 1e-5, "bf16": True, "load": None}, indent="\t"), "--lr 1e-5 --bf16"),
        ("split: 969,30,1", "--split 969,30,1"),
        ("split: [969, 30, 1]\nwindow-size: [127, 0]", "--split 969,30,1 --window-size 127,0"),
        ("step-batch-size-schedule: 0:16", "--step-batch-size-schedule 0:16"),
        ("step-batch-size-schedule: [0:16, 100:32]", "--step-batch-size-schedule 0:16 100:32"),
        ("seed: 010\nwandb-exp-name: 1.10\nsave: 2026-01-02", "--seed 10 --wandb-exp-name 1.10 --save 2026-01-02"),
        ("train-iters: 1_000\nlr-decay-iters: 1e5", "--train-iters 1000 --lr-decay-iters 100000"),
        ("train-tokens: 2.0e+12", "--train-tokens 2T"),
        ("data-path: no\nwandb-project: off\nload: 'null'", "--data-path no --wandb-project off --load null"),
        ("position-embedding-type: none", "--position-embedding-type none"),
        ("bf16: yes\nswiglu: On\nfp16: no\nsft: off\nprofile: 'False'\nmock-data: 1", "--bf16 --swiglu --mock-data"),
        ("fp8-activations: false", "--no-fp8-activations"),
        ("no-fp8-activations: true", "--no-fp8-activations"),
        ("load: null\nsave: ~\nbf16: null", ""),
        ("num_layers: 2\n--hidden-size: 8\nlayernorm_epsilon: 1", "--num-layers 2 --hidden-size 8 --norm-epsilon 1"),
        ("data-path: 1 web 2 code", "--data-path 1 web 2 code"),
        ("data-path: |\n  1 web \\\n  2 code\nsave: >\n  out\n", "--data-path 1 web 2 code --save out"),
        ("data-path:\n- 1 web\n- [2, code]", "--data-path 1 web 2 code"),
        ("data-path: [web]\nsave: [out]", "--data-path web --save out"),
        ("rampup-batch-size: []", "--rampup-batch-size"),
        ("wandb-exp-name: --lr\nnull-tokenizer-pad-id: -1", "--wandb-exp-name=--lr --null-tokenizer-pad-id -1"),
        ("model:\n  num-layers: 2\noptimizer:\n  rate:\n    lr: 1", "--num-layers 2 --lr 1"),
        ("wandb:\n  project: p\nfp8:\n  format: e4m3", "--wandb-project p --fp8-format e4m3"),
        ("save: &folder out\nload: *folder", "--save out --load out"),
        ("base: &base\n  lr: 1\n  seed: 2\nrun:\n  <<: *base\n  lr: 3", "--lr 3 --seed 2"),
        ("lr: 0.1\nlr: 1e-1", "--lr 0.1"),
        ("num-key-value-heads: 2\nfp8-hybrid: true\nfp8-e4m3: false", "--num-key-value-heads 2 --fp8-hybrid"),
        ("use-rotary-position-embeddings: true\nposition-embedding-type: none", "--position-embedding-type rope"),
        ("manual-gc: true\nnum_workers: 2\nuse-flash-attn: false", "--manual-gc --num-workers 2"),
        ("deepspeed: false\nnum-experts: null\nexpert-model-parallel-size: 1", "--expert-model-parallel-size 1"),
    ],
)
def test_yaml_means_what_was_typed(text, typed):
    assert from_file(text) == config(typed)


def test_toml_tables_group_keys_and_numbers_keep_their_digits():
    text = "train_iters = 1_000\nsplit = [9, 1]\n[wandb]\nexp-name = 1.10\n[optimizer.rate]\nlr = 1_0.5\nfp16 = false"
    assert from_file(text, name="run.toml") == config("--train-iters 1000 --split 9,1 --wandb-exp-name 1.10 --lr 10.5")


def test_a_path_with_spaces_stays_whole():
    Path("my data.idx").touch()
    assert from_file("data-path: my data").data.data_path == ("my data",)
    assert from_file("data-path: [1, new data, 2 old data]").data.data_path == ("1", "new data", "2", "old data")


@pytest.mark.parametrize(
    ("text", "note"), [("", "--config run.yaml"), ("# Nothing.\n", "--config run.yaml"), ("save:\n", "--save")]
)
def test_what_is_empty_sets_nothing_and_is_named(text, note):
    read = from_file(text)
    assert read.given == set() and list(dict(read.idle)) == [note]


BOMB = "a0: &a0 [x, x]\n" + "".join(f"a{n}: &a{n} [*a{n - 1}, *a{n - 1}]\n" for n in range(1, 60))
MERGES = "a0: &a0 {lr: 1}\n" + "".join(f"a{n}: &a{n} {{<<: [*a{n - 1}, *a{n - 1}]}}\n" for n in range(1, 60))
MISTAKES = [
    ("lr: 1\nhiden_size: 8", "run.yaml, line 2: Unknown key hiden_size. Did you mean hidden-size?"),
    ("rate:\n  lr-warmup-iter: 8", "line 2: under rate: Unknown key lr-warmup-iter. Did you mean lr-warmup-iters?"),
    ("num-layers: 2.5", "run.yaml, line 1: num-layers: '2.5' is not a whole number."),
    ("num-layers: 5000", "run.yaml, line 1: --num-layers 5000 is over the limit"),
    ("train-iters: 1,000", "train-iters: '1,000' is not a whole number"),
    ("lr: .nan", "lr: '.nan' is not a number"),
    ("lr: [1, 2]", "lr takes one value, not a list of 2"),
    ("offload: [optimiser]", "offload: optimiser is not built into megafp8"),
    ("data-path: [a, null]", "line 1: data-path has a list of other things"),
    ("data-path: [a, '']", "data-path has an empty word"),
    ("bf16: maybe", "bf16 is a switch. Give it true or false, not maybe."),
    ("bf16:", "bf16 is a switch"),
    ("save: false", "save takes a value, not false"),
    ("save: ''", "line 1: --save has an empty value"),
    ("save: ${SCRATCH}/run", "save has ${SCRATCH}, but a file's variables are not expanded"),
    ("save: s3://bucket/run", "is a URL"),
    ("lr: 1\nlr: 2", "line 2: lr is set already, by lr at run.yaml, line 1"),
    ("norm-epsilon: 1\na:\n  layernorm_epsilon: 2", "line 3: layernorm_epsilon is set already, by norm-epsilon"),
    ("eval:\n  global-batch-size: 8", "could be --global-batch-size or --eval-global-batch-size"),
    ("mtp-num-layers: 8", "run.yaml, line 1: Cannot honour --mtp-num-layers 8"),
    ("yaml-cfg: other.yaml", "--config takes a YAML file"),
    ("config: other.yaml", "one file cannot name another"),
    ("help: true", "that flag is for the command line"),
    ("lr: !include rate.yaml", "the tag !include means nothing"),
    ("lr: 1\n---\nlr: 2", "line 3: a second YAML document"),
    ("lr = 1", "TOML needs a name in .toml"),
    ("lr: 1\nsave: 'out\nseed: 2", "not valid YAML while scanning a quoted scalar from line 2"),
    ("? [a]\n: 1", "no table of names and values"),
    ("lr: \x01\x02", "holds control characters"),
    ("data-path: &a [*a]", "leads back to itself"),
    ("data-path: " + "[" * 600, "nested too deeply"),
    (BOMB, "over the limit of 50,000 keys and values"),
    (MERGES, "over the limit of 50,000 keys and values"),
    ("#" * (MAX_CONFIG_BYTES + 1), "over the limit of 2,097,152 bytes"),
]


@pytest.mark.parametrize(("text", "message"), MISTAKES, ids=[text[:30] for text, _ in MISTAKES])
def test_a_mistake_is_named_with_its_place(text, message):
    with pytest.raises(UserError, match=re.escape(message)):
        from_file(text)


@pytest.mark.parametrize(
    ("data", "message"),
    [
        (b"save = runs/a", "run.toml is not valid TOML: Invalid value (at line 1"),
        (b"lr = 1\nlr = 2\n", "line 2"),
        (b"[rate]\nmin_rl = 1", "run.toml: under rate: Unknown key min_rl. Did you mean min-lr?"),
        (b"[[data-path]]\nweight = 1", "data-path has a list of other things"),
        (b'save = "caf\xe9"', "it is not UTF-8"),
    ],
)
def test_a_mistake_in_toml_is_named(data, message):
    Path("run.toml").write_bytes(data)
    with pytest.raises(UserError, match=re.escape(message)):
        config("--config run.toml")


def test_all_the_mistakes_are_named_at_once():
    with pytest.raises(UserError, match=r"line 1: Unknown key laod.*\n.*line 3: lr: 'x'"):
        from_file("laod: a\nseed: 1\nlr: x")


def test_a_family_of_idle_flags_takes_switches_and_values():
    text = "moe-grouped-gemm: true\nmoe-permute-fusion: false\nmoe-router-topk: 2"
    assert from_file(text) == config("--moe-grouped-gemm --moe-router-topk 2")


def test_each_of_megatrons_flags_is_read_as_on_the_command_line():
    rules = {name: rule for name, rule in table("train").rules.items() if "*" not in name}
    idle = {name: "1" if rule.value else "" for name, rule in rules.items() if not rule.refused}
    text = "".join(f"{name[2:]}: {value or 'true'}\n" for name, value in idle.items())
    assert from_file(text) == config(*(f"{name} {value}" for name, value in idle.items()))
    parser = Config.parser()
    for name in rules.keys() - idle.keys():
        Path("run.yaml").write_text(f"{name[2:]}: 77")
        with pytest.raises(UserError, match=f"Cannot honour {name}"):
            parser.read(["--config", "run.yaml"])


@pytest.mark.parametrize(
    ("text", "flags", "result"),
    [
        ("lr: 1\nseed: 2", "--lr 3", "--lr 3 --seed 2"),
        ("data-path: [1, a, 2, b]", "--data-path c", "--data-path c"),
        ("bf16: true\nfp8-format: e4m3\nlr: 1", "--unset bf16 --unset fp8_format", "--lr 1"),
        ("bf16: true", "--fp16", "--fp16"),
        ("fp8-activations: true", "--no-fp8-activations", "--no-fp8-activations"),
        ("train-tokens: 1B\nlr-warmup-iters: 2", "--train-iters 5", "--train-iters 5 --lr-warmup-iters 2"),
        ("train-iters: 5\nlr-warmup-iters: 2", "--train-tokens 1B --lr-warmup-fraction 0.1", None),
        ("data-path: a\nsplit: 9,1", "--mock-data", None),
        ("train-data-path: a\nvalid-data-path: b", "--data-path c", None),
        ("data-path: a\nsplit: 9,1", "--data-args-path b", "--data-args-path b --split 9,1"),
        ("model: llama2-7b\nswiglu: false", "", "--model llama2-7b --unset swiglu"),
        ("model: gpt2\nnum-layers: 2", "--model gpt2-xl", "--model gpt2-xl --num-layers 2"),
    ],
)
def test_the_command_line_wins_wherever_it_stands(text, flags, result):
    assert from_file(text, flags) == config(flags, "--config run.yaml") == config(result or flags)


def test_a_model_on_the_command_line_replaces_an_architecture_that_the_file_spells_out():
    read = from_file("num-layers: 2\nswiglu: true\nseq-length: 64", "--model gpt2")
    assert read.values() == config("--model gpt2 --seq-length 64").values()
    assert list(dict(read.idle)) == ["--num-layers", "--swiglu"]


def test_a_later_file_wins():
    Path("base.toml").write_text("lr = 1\nseed = 2\nbf16 = true\ntrain-iters = 3")
    Path("more.yaml").write_text("lr: 4\nbf16: false\ntrain-tokens: 5K")
    assert config("--config base.toml --config more.yaml") == config("--lr 4 --seed 2 --train-tokens 5000")


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        ("--no-bf16", "give --unset bf16"),
        ("--unset bf61", "Did you mean bf16?"),
        ("--config absent.yaml", "Cannot read --config absent.yaml: No such file"),
    ],
)
def test_a_mistake_beside_the_file_is_named(flags, message):
    with pytest.raises(UserError, match=re.escape(message)):
        from_file("bf16: true", flags)


def test_the_manuals_file_is_a_whole_run():
    (text,) = re.findall(r"```yaml\n(.*?)```", (ROOT / "docs/launching.md").read_text(), re.DOTALL)
    run = checked(from_file(text).replace(world_size=8))
    assert (run.model.num_layers, run.data.seq_length, run.notes) == (16, 8192, ())


def some_words(field, hint, text):
    """What to type after a flag."""
    hint = next((each for each in typing.get_args(hint) if typing.get_origin(each) is tuple), hint)
    limits, kinds = field.metadata, {hint, *typing.get_args(hint)}
    if bool in kinds:
        return []
    word = text
    if limits["choices"]:
        word = limits["choices"][-1]
    elif float in kinds:
        word = str((limits["at_least"] or 0) + 1e-7)
    elif int in kinds:
        word = "7"
    return [word] * (2 if typing.get_origin(hint) is tuple else 1)


@pytest.mark.parametrize("text", ["null", "true", "0:16", "1e3", "a b: #é\t'\"", "[x]", r"layers\.\d$"])
def test_every_flag_is_saved_as_it_was_given(text):
    argv = []
    for section in sections().values():
        hints = typing.get_type_hints(section)
        for field in flag_fields(section):
            if field.name != "extension":  # It would be imported.
                argv += [spelling(field.name), *some_words(field, hints[field.name], text)]
    given = Config.from_args(argv)
    assert given.given == given.flags().keys() - {"extension"}
    assert from_file(flags_text(given)) == given


def test_a_default_is_saved_only_if_it_was_given():
    given = config("--hidden-dropout 0.1 --no-fp8-activations --wandb-project=")
    assert flags_text(given) == "hidden-dropout: 0.1\nfp8-activations: false\nwandb-project: ''\n"
    assert from_file(flags_text(given)) == given
