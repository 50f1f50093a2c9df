"""The page of limits gives the numbers that the code holds to, and leaves none out."""

import importlib
import re
from collections import Counter

from megafp8.preprocess.documents import InputConfig
from tests.runs import ROOT

# These shorten a message or shape a kernel, and refuse no input.
OTHERS = ("megafp8/kernels/", "megafp8/printable.py", "megafp8/console.py")


def test_the_table_has_every_limit():
    limits = [InputConfig().max_document_chars]
    for path in ROOT.glob("megafp8/**/*.py"):
        name = str(path.relative_to(ROOT))
        for constant in () if name.startswith(OTHERS) else re.findall(r"^(MAX_\w+) =", path.read_text(), re.MULTILINE):
            limits.append(getattr(importlib.import_module(name.removesuffix(".py").replace("/", ".")), constant))
    stated = re.findall(r"\| ([\d,.e+]+) \|$", (ROOT / "docs/limits.md").read_text(), re.MULTILINE)
    assert Counter(float(number.replace(",", "")) for number in stated) == Counter(map(float, limits))
