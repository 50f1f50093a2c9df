"""The package, installed outside the checkout in each way that people install it, preprocesses and trains."""

import json
import os
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

from tests.runs import LLAMA, ROOT, rows, run_command, words

pytestmark = pytest.mark.slow

SOURCES = ["megafp8", "csrc", "setup.py", "pyproject.toml", "MANIFEST.in", "README.md"]
# A real isolated build would need the network, so a torch that cannot be imported stands in for none at all.
NO_TORCH = "raise ImportError('the build must not need torch')"


@pytest.fixture
def source(tmp_path):
    """A copy of what a fresh clone has."""
    (folder := tmp_path / "source").mkdir()
    for name in SOURCES:
        if (ROOT / name).is_dir():
            shutil.copytree(ROOT / name, folder / name, ignore=shutil.ignore_patterns("*.so", "__pycache__"))
        else:
            shutil.copy(ROOT / name, folder)
    return folder


def python(*arguments, cwd, **variables):
    command = words(Path(sys.executable), *arguments)
    done = run_command(command, cwd=cwd, env={**os.environ, **variables}, timeout=900)
    assert done.returncode == 0, done.stdout + done.stderr
    return done.stdout


def build_tool(tmp_path, *arguments, **variables):
    """Run pip or build, without torch. The CUDA part has a test of its own."""
    (tmp_path / "blocked").mkdir(exist_ok=True)
    (tmp_path / "blocked/torch.py").write_text(NO_TORCH)
    python(*arguments, cwd=tmp_path, PYTHONPATH=str(tmp_path / "blocked"), MEGAFP8_CUDA="0", **variables)


def install(tmp_path, what, **variables):
    options = "-m pip install --no-deps --no-index --no-build-isolation --no-cache-dir --target"
    build_tool(tmp_path, options, tmp_path / "site", what, **variables)


def installed(tmp_path, *arguments):
    return python(*arguments, cwd=tmp_path, PYTHONPATH=str(tmp_path / "site"))


def preprocess_and_train(tmp_path, *flags):
    """Returns what training printed."""
    where = installed(tmp_path, "-c", Path("print(__import__('megafp8').__file__)"))
    assert Path(where.strip()).is_relative_to(tmp_path / "site")
    (tmp_path / "text.jsonl").write_text(f"{json.dumps({'text': ' '.join(map(str, range(60)))})}\n" * 40)
    tokenizer = "--tokenizer-type NullTokenizer --vocab-size 67"
    installed(tmp_path, tmp_path / "site/bin/megafp8", "preprocess --input text.jsonl --output-prefix d", tokenizer)
    return train(tmp_path, *flags)


def train(tmp_path, *flags):
    run = "--data-path d_text_document --bf16 --fp8-format hybrid --train-iters 10 --metrics-file metrics"
    printed = installed(tmp_path, tmp_path / "site/bin/megafp8", "train", LLAMA, run, *flags)
    losses = [row["lm_loss"] for row in rows(tmp_path / "metrics")]
    assert losses[-1] < losses[0] - 0.2
    return printed


def test_from_a_wheel_built_from_the_sdist(source, tmp_path):
    build_tool(tmp_path, "-m build --no-isolation --outdir", tmp_path / "dist", source)  # The wheel is from the sdist.
    install(tmp_path, *(tmp_path / "dist").glob("*.whl"))
    assert "native (" in preprocess_and_train(tmp_path, "--kernels native")
    installed(tmp_path, "-m megafp8 report metrics")
    assert "<svg" in (tmp_path / "metrics.html").read_text()


def test_from_a_git_url(source, tmp_path):
    shutil.copy(ROOT / ".gitignore", source)
    for command in ("init -q", "add .", "-c user.name=test -c user.email=test@localhost commit -qm source"):
        subprocess.run(["git", *command.split()], cwd=source, check=True)
    install(tmp_path, f"git+{source.as_uri()}")
    assert "native (" in preprocess_and_train(tmp_path, "--kernels native")


def test_without_a_compiler_it_trains_resumes_and_exports_and_says_what_is_missing(source, tmp_path):
    install(tmp_path, source, CXX="/no/compiler")
    assert not list((tmp_path / "site").rglob("*.so"))
    flags = "--save run --load run --exit-interval 5"
    assert "PyTorch definitions: the extension was not built" in preprocess_and_train(tmp_path, flags)
    train(tmp_path, flags)
    assert len(rows(tmp_path / "metrics")) == 10
    installed(tmp_path, "-m megafp8 convert run exported --to hf")
    assert (tmp_path / "exported/model.safetensors").exists()
