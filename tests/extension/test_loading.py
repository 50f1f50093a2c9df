"""`--extension`, and checkpoints that were trained with one."""

import json
import subprocess
import sys

import pytest
import torch
from torch import nn

import megafp8
import megafp8.cli
from megafp8.errors import UserError
from tests import engines
from tests.runs import LLAMA, assert_identical, config, run_command, stored_state, torchrun_command, words

MODEL = f"{LLAMA} --mock-data"
SOURCE = """
import pathlib, torch, megafp8
from beside import WIDTH
pathlib.Path(__file__).with_name("imported").touch()
def gate(hidden):
    return torch.nn.Sequential(torch.nn.Linear(hidden, WIDTH), torch.nn.Linear(WIDTH, hidden))
MINE = megafp8.Extension(block=lambda site: [site.attention(), site.mlp(), site.per_token("extra", lambda: gate(32))])
"""


def with_extra(width=8):
    def gate():
        return nn.Sequential(nn.Linear(32, width), nn.Linear(width, 32))

    return megafp8.Extension(block=lambda site: [site.attention(), site.mlp(), site.per_token("extra", gate)])


@pytest.fixture(scope="module")
def saved(tmp_path_factory):
    """Two of four steps, under the real launcher, from a module in the current folder."""
    folder = tmp_path_factory.mktemp("lab")
    (folder / "lab_layer.py").write_text(SOURCE)
    (folder / "beside.py").write_text("WIDTH = 8")
    flags = MODEL, "--extension lab_layer:MINE --save run --exit-interval 2 --pipeline-model-parallel-size 2"
    done = run_command(torchrun_command(2, *flags), cwd=folder)
    assert done.returncode == 0, done.stderr
    assert "extension  lab_layer:MINE; 2 x attention() + mlp() + per_token(extra)" in done.stdout
    (folder / "imported").unlink()
    return folder / "run"


def failure(capsys, *argv):
    with pytest.raises(SystemExit, match="2"):
        megafp8.cli.main(words(*argv))
    return capsys.readouterr().err


@pytest.mark.slow
def test_without_its_extension_a_checkpoint_names_it_and_imports_nothing(saved, capsys, monkeypatch):
    monkeypatch.chdir(saved.parent)
    monkeypatch.syspath_prepend(saved.parent)
    missing = "has layers from the extension lab_layer:MINE"
    for command in "pretrain", "plan":
        assert missing in failure(capsys, command, MODEL, "--load", saved)
    assert missing in failure(capsys, "pretrain", MODEL, "--finetune --load", saved)
    assert missing in failure(capsys, "generate", saved)
    with pytest.raises(UserError, match=missing):
        megafp8.load_model(saved)
    assert "no Hugging Face architecture can express" in failure(capsys, "convert", saved, "exported --to hf")
    megafp8.cli.main(words("inspect", saved, "--json --verify --tensors"))
    facts = json.loads(capsys.readouterr().out)
    assert facts["extension"] == "lab_layer:MINE (block)" and "[8, 32]" in facts["tensors"]["layers.1.extra.0.weight"]
    assert not (saved.parent / "imported").exists() and not (saved.parent / "exported").exists()


def test_the_same_layers_may_come_from_a_file_or_from_other_code(saved, tmp_path):
    (tmp_path / "moved.py").write_text(SOURCE.replace("from beside import WIDTH", "WIDTH = 8"))
    by_path = engines.build(MODEL, "--load", saved, "--extension", tmp_path / "moved.py:MINE")
    assert (
        "trained with the extension lab_layer:MINE (block), and this run has the extension moved.py"
        in by_path.config.notes[-1]
    )
    assert_identical(engines.masters(by_path), stored_state(saved, moments=False))
    assert engines.build(MODEL, "--load", saved, extension=with_extra()).progress.adam_steps == 2


@pytest.mark.parametrize(
    ("extension", "difference"),
    [
        (with_extra(4), r"layers.0.extra.0.weight is \[4, 32\], and was \[8, 32\]"),
        (megafp8.Extension(block=lambda site: with_extra().block(site)[::-1]), r"layer 0 is per_token\(extra\) \+ mlp"),
    ],
)
def test_another_model_neither_resumes_nor_loads(saved, extension, difference):
    with pytest.raises(UserError, match=difference):
        engines.build(MODEL, "--load", saved, extension=extension)
    with pytest.raises(UserError, match=difference):
        megafp8.load_model(saved, extension=extension)


def test_a_new_run_may_add_layers_to_stored_weights_but_not_reshape_them(saved, tmp_path):
    megafp8.train(config(MODEL, "--save", tmp_path))
    with pytest.raises(UserError, match="give --finetune"):
        engines.build(MODEL, "--load", tmp_path, extension=with_extra())
    run = engines.build(MODEL, "--finetune --load", tmp_path, extension=with_extra())
    initial = engines.masters(engines.build(MODEL, extension=with_extra()))
    assert_identical(engines.masters(run), initial | stored_state(tmp_path, moments=False))
    assert "initialised anew: layers.0.extra.0.weight" in run.config.notes[-1]
    with pytest.raises(UserError, match=r"the shape \[4, 32\], but it is \[8, 32\]"):
        engines.build(MODEL, "--finetune --load", saved, extension=with_extra(4))


def test_a_standard_model_exports_and_loads_but_does_not_lose_its_loss_on_resuming(tmp_path):
    extension = megafp8.Extension(losses={"z_loss": lambda t: t.logsumexp.square()}, name="with z")
    megafp8.train(config(MODEL, "--exit-interval 2 --save", tmp_path / "run"), extension)
    megafp8.cli.main(words("convert", tmp_path / "run", tmp_path / "hf", "--to hf --no-tokenizer"))
    tokens = torch.arange(8).unsqueeze(0)
    assert torch.equal(megafp8.load_model(tmp_path / "hf")(tokens), megafp8.load_model(tmp_path / "run")(tokens))
    with pytest.raises(UserError, match=r"trained with the extension with z \(losses\)"):
        engines.build(MODEL, "--load", tmp_path / "run")
    assert engines.build(MODEL, "--load", tmp_path / "run", extension=megafp8.Extension(name="none")).progress.iteration


@pytest.mark.parametrize(
    ("reference", "message"),
    [
        ("", "must be MODULE:NAME"),
        ("tests.extension.zoo", "must be MODULE:NAME"),
        ("no_such_module:X", "neither in .* nor on Python's path"),
        ("folder/layer:X", "nor a path that ends in .py"),
        ("missing.py:X", "is not a file"),
        ("tests.extension.zoo:EVERY", "no Extension called EVERY. It has EVERYTHING, WITH_DROPOUT"),
        ("tests.extension.zoo:block", "no Extension called block"),
    ],
)
def test_a_wrong_reference(reference, message):
    with pytest.raises(ValueError, match=message):
        megafp8.Config.from_args(["--extension", reference])


def test_the_interface_loads_without_torch():
    code = "import sys, megafp8; megafp8.Extension(callbacks=[megafp8.Callback()]); sys.exit('torch' in sys.modules)"
    assert subprocess.run([sys.executable, "-c", code]).returncode == 0
