"""Settings by layer: a number or a list expression, which is parsed and never run."""

import itertools

import pytest

from megafp8.config.checks import checked
from megafp8.config.layer_patterns import marks_of, pattern_of
from megafp8.config.presets import preset_flags
from megafp8.errors import UserError
from tests.runs import LLAMA, config

SIX = f"{LLAMA} --mock-data --num-layers 6 --window-size 3,0"
YARN = "--position-embedding-type yarn"


@pytest.mark.parametrize(
    ("text", "windows", "with_rope"),
    [
        ("3", "110110", "110110"),
        ("4", "111011", "111011"),
        ("1", "000000", "000000"),
        ("0", "111111", "111111"),
        ("[1,0,0,1,1,0]", "100110", "011001"),
        (" ([0]*2 + [1]) * 2", "001001", "110110"),
        ("[1]+5*[0]", "100000", "011111"),
    ],
)
def test_what_each_flag_makes_of_it(text, windows, with_rope):
    model = checked(config(SIX).replace(window_attn_skip_freq=text, no_rope_freq=text)).model
    assert model.windows == tuple(3 if digit == "1" else None for digit in windows)
    assert model.rotary_layers == tuple(digit == "1" for digit in with_rope)


@pytest.mark.parametrize("nth", [False, True])
def test_every_pattern_can_be_written_and_python_reads_it_alike(nth):
    for marks in itertools.product([False, True], repeat=8):
        text = pattern_of(marks, nth) or "0"
        assert marks_of("--flag", text, 8, nth) == marks
        assert text.isdecimal() or eval(text) == list(marks)


@pytest.mark.parametrize(
    ("flags", "named"),
    [
        ("--no-rope-freq [0,1]*2", r"--no-rope-freq \[0,1\]\*2 lists 4 layers, but the model has 6"),
        ("--window-attn-skip-freq []", "--window-attn-skip-freq .* lists 0 layers"),
        ("--no-rope-freq [0,2]*3", "list of 0 and 1"),
        ("--no-rope-freq=-1", "neither a number"),
        ("--no-rope-freq 0,1,0,1,0,1", "neither a number"),
        ("--no-rope-freq [[1]]*6", "neither a number"),
        ("--no-rope-freq [1]*[6]", "neither a number"),
        ("--no-rope-freq [1]*9**9**9", "neither a number"),
        ("--no-rope-freq list(range(6))", "neither a number"),
        (f"--no-rope-freq {'(' * 5000}1{')' * 5000}", "neither a number"),
        (f"--no-rope-freq {'[]+' * 50000}[]", "neither a number"),
        (f"--no-rope-freq [1]*{10**30}", "more than 2,048 layers"),
        ("--rotary-scaling-factor 4", "Give --position-embedding-type yarn"),
        (f"{YARN} --rotary-percent 0.5", "YaRN does not take --rotary-percent 0.5"),
        (f"{YARN} --rotary-base 1", "above 1"),
        (f"{YARN} --yarn-beta-fast 0.5", "at least --yarn-beta-slow"),
    ],
    ids=lambda text: text[:40],
)
def test_bad_input_is_named(flags, named):
    with pytest.raises(UserError, match=named):
        checked(config(SIX, flags))


@pytest.mark.parametrize(
    ("flags", "reason"),
    [
        ("--mscale 2", "without YaRN"),
        (f"--use-rope-scaling {YARN}", "YaRN stretches RoPE instead"),
        ("--no-rope-freq 2 --position-embedding-type none", "without RoPE"),
        ("--window-attn-skip-freq 2", "without --window-size"),
        ("--fp32-residual-connection", "without --bf16 or --fp16"),
    ],
)
def test_a_flag_without_work_is_noted(flags, reason):
    assert f"{flags.split()[0]} ({reason})" in checked(config(LLAMA, "--mock-data", flags)).notes[-1]


def test_a_file_may_give_a_list_or_an_expression(tmp_path):
    (tmp_path / "run.yaml").write_text("no-rope-freq: [1, 0, 0, 0, 0, 1]\nwindow-attn-skip-freq: '[1,0]*3'")
    model = config(SIX, "--config", tmp_path / "run.yaml").model
    assert (model.rotary_layers, model.windows) == ((False, *[True] * 4, False), (3, None) * 3)


def test_a_folder_with_a_model_is_not_taken_for_a_later_preset(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "Qwen3-8B").mkdir()
    assert preset_flags("Qwen3-8B")
    (tmp_path / "Qwen3-8B/config.json").write_text("{}")
    assert config("--model Qwen3-8B").unread_model.name == "Qwen3-8B"
