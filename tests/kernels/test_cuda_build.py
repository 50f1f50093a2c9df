"""`setup.py` compiles the CUDA kernels for each card without spills, into an extension that needs no driver."""

import os
import re
import runpy
import sys
from unittest.mock import patch

import pytest

from tests.kernels import toolchain

REPORT = r"Compiling entry function '(\w+)' for '(\w+)'\n.*\n\s*(\d+) bytes stack frame, (\d+) bytes spill stores"
WITHOUT_A_CARD = """
import torch, _native
try:
    _native.kernels_at(_native.cuda, torch.empty(1024))["amax"](torch.ones(2, 8), torch.zeros(1))
except RuntimeError as error:
    print(error)
"""


@pytest.mark.slow
def test_the_build_spills_no_register_and_imports_without_a_driver(tmp_path):
    """Objects that an installation from this checkout has compiled already are used again."""
    toolchain.nvcc()
    settings = {
        name: value for name, value in os.environ.items() if name not in ("MEGAFP8_CUDA", "TORCH_CUDA_ARCH_LIST")
    }
    settings.pop("MEGAFP8_QUICK_ARCH", None)
    command = sys.executable, "setup.py", "build_ext", "--build-lib", tmp_path, "--build-temp", tmp_path
    printed = toolchain.run(*command, cwd=toolchain.ROOT, env=settings)
    assert "not built" not in printed, printed

    resources = (tmp_path / "cuda-resources.txt").read_text()
    kernels = re.findall(REPORT, resources)
    assert len(kernels) == resources.count("Compiling entry function") and "warning" not in resources
    assert {card for _, card, _, _ in kernels} == {"sm_80", "sm_89", "sm_90", "sm_100", "sm_120"}
    assert [kernel for kernel in kernels if kernel[2:] != ("0", "0")] == []  # An array on the stack is as slow.

    toolchain.run(*command, cwd=toolchain.ROOT, env=settings | {"MEGAFP8_QUICK_ARCH": "9.0"})
    assert (tmp_path / "cuda-resources.txt").read_text() == resources  # Objects that are there already are quicker.

    [library] = (tmp_path / "megafp8/kernels").glob("_native*")
    symbols = toolchain.run("nm", "--dynamic", "--just-symbols", library).split()
    assert [name for name in symbols if re.match("_*cu(da|blas|[A-Z])", name)] == []  # PyTorch has its own runtime.
    hidden = settings | {"CUDA_VISIBLE_DEVICES": ""}
    assert "CUDA: " in toolchain.run(sys.executable, "-c", WITHOUT_A_CARD, cwd=library.parent, env=hidden)


@pytest.fixture
def architectures(monkeypatch):
    with patch("setuptools.setup"):
        script = runpy.run_path(str(toolchain.ROOT / "setup.py"))

    def targets(text, release="13.0"):
        monkeypatch.setenv("TORCH_CUDA_ARCH_LIST", text)
        wanted = script["wanted_architectures"](f"Cuda compilation tools, release {release}, V{release}.88")
        return " ".join(flag.rpartition("=")[2] for flag in script["architecture_flags"](wanted))

    return targets


@pytest.mark.parametrize(
    ("text", "targets"),
    [
        ("", "sm_80 compute_89 sm_100 sm_120 sm_89 sm_90"),
        ("9.0a", "sm_90"),
        ("8.6;Hopper", "sm_86 compute_89 sm_90"),
        ("7.5 10.0 12.0+PTX", "sm_75 compute_89 sm_100 sm_120"),
    ],
)
def test_torch_cuda_arch_list_is_honoured(architectures, text, targets):
    assert architectures(text) == targets


def test_blackwell_is_left_out_where_nvcc_does_not_know_it(architectures):
    assert architectures("", release="12.6") == "sm_80 compute_89 sm_89 sm_90"
    assert "sm_100" in architectures("", release="12.8")


def test_a_malformed_list_of_architectures_is_named(architectures):
    with pytest.raises(Exception, match="TORCH_CUDA_ARCH_LIST has 'sm_90'"):
        architectures("sm_90")
