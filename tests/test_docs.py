"""The commands of the README run as written, and the docs' links lead somewhere."""

import os
import re
import sys
import tomllib
from pathlib import Path

import pytest
import torch

from tests.runs import GPT, ROOT, run_command, words

PYTHON = Path(sys.executable)
SMALLER = "--seq-length 16 --train-iters 20 --eval-iters 1"
# What stands in for each program: the environment is there already, runs are short, and traffic stays on loopback.
PROGRAMS = {
    "make": f"""case $1 in
        demo) ARGS="--train-iters 60";; test) ARGS="--numprocesses 0 tests/pipeline -k known_bad";; esac
        command -p make "$@" BIN={PYTHON.parent} ARGS="$ARGS" -o .venv/.package -o .venv/.extra-test""",
    "torchrun": f'{PYTHON} -m torch.distributed.run --standalone --local-addr 127.0.0.1 "$@" {SMALLER}',
    "megafp8": f'{PYTHON} -m megafp8 "$@"',
}


def blocks(page, language):
    return re.findall(rf"^```{language}\n(.*?)^```", (ROOT / page).read_text(), re.DOTALL | re.MULTILINE)


@pytest.fixture
def clone(tmp_path):
    for name in ("Makefile", "pyproject.toml", "csrc", "examples", "pretrain_gpt.py", "tests"):
        (tmp_path / name).symlink_to(ROOT / name)
    (tmp_path / ".venv/bin").mkdir(parents=True)
    (tmp_path / ".venv/bin/activate").touch()
    return tmp_path


def follow(page, folder):
    functions = [f"{name}() {{\n{body}\n}}" for name, body in PROGRAMS.items()]
    snippets = [f"{PYTHON} - <<'END'\n{code}END" for code in blocks(page, "python")]
    script = "\n".join(["set -e", *functions, *blocks(page, "sh"), *snippets])
    environment = {name: value for name, value in os.environ.items() if not name.startswith(("MAKE", "PYTEST"))}
    done = run_command(["bash", "-c", script], cwd=folder, env=environment | {"HF_HUB_OFFLINE": "1"}, timeout=900)
    assert done.returncode == 0, done.stdout + done.stderr
    return done.stdout


@pytest.mark.slow
def test_the_readme(clone):
    printed = follow("README.md", clone)
    first, last = map(float, re.search(r"The loss fell from (\S+) to (\S+) on", printed).groups())
    assert last < first - 0.5 and "native (" in printed and "1 passed" in printed


def test_the_extension_of_the_manual_trains_and_loads(tmp_path):
    gate, use = blocks("docs/extending.md", "python")[:2]
    scope = {"flags": words(GPT, "--mock-data --save", tmp_path)}
    exec(gate + use, scope)
    assert {"gate_loss", "z_loss"} < scope["result"].metrics[1].keys()
    assert scope["model"](torch.tensor([[1, 2]])).shape == (1, 2, 67)


def test_the_architecture_page_has_the_import_rules_rows_and_names_real_files():
    page, settings = (ROOT / "docs/architecture.md").read_text(), tomllib.loads((ROOT / "pyproject.toml").read_text())
    layers = [row.split(" | ") for row in settings["tool"]["importlinter"]["contracts"][0]["layers"]]
    assert [row[:40].split() for row in blocks("docs/architecture.md", "text")[0].splitlines()] == layers
    paths = re.findall(r"`(\w+/[\w/.]+)`", page)
    assert (
        len(paths) > 20 and [p for p in paths if not (ROOT / "megafp8" / p).exists() and not (ROOT / p).exists()] == []
    )


@pytest.mark.parametrize("page", [ROOT / "README.md", *sorted(ROOT.glob("docs/**/*.md"))], ids=lambda p: p.stem)
def test_links_lead_to_files_and_headings(page):
    for target, anchor in re.findall(r"\]\((?!http)([^)#]*)#?([^)]*)\)", page.read_text()):
        path = page.parent / (target or page.name)
        assert path.exists(), target
        if anchor:
            headings = re.findall(r"^#+ (.*)", path.read_text(), re.MULTILINE)
            assert anchor in [re.sub(r"[^\w -]", "", text).lower().replace(" ", "-") for text in headings]
