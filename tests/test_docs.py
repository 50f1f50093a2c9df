"""The manual's links lead somewhere, and its reference pages agree with the code."""

import re
import tomllib

import pytest
import torch

from tests.pages import blocks
from tests.runs import GPT, ROOT, words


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
