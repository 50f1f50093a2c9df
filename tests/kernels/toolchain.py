"""Find NVIDIA's tools, and build the shipped CUDA sources for the simulator."""

import ctypes
import fcntl
import functools
import hashlib
import os
import re
import shutil
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[2]
SIMULATOR, CACHE = Path(__file__).parent / "simulator", ROOT / "build" / "simulator"
FLAGS = ["-std=c++17", "-fPIC", "-fvisibility=hidden", "-ffp-contract=off", "-fno-strict-aliasing"]
FLAGS += ["-fcf-protection=none"]  # A shadow stack would forbid the jumps between fibers.
# The two builds also take the two ways to convert FP8: by instruction, and by arithmetic on cards before Ada.
PLAIN = ("-Og", "-DSIMULATED_ARCH=900")
SANITIZED = ("-Og", "-g1", "-DSIMULATED_ARCH=800", "-fsanitize=address,undefined", "-fno-sanitize-recover=all")


def lacking(what):
    """Skip the test, except in CI, which must run everything."""
    (pytest.fail if os.environ.get("MEGAFP8_CI") == "1" else pytest.skip)(f"needs {what}")


def run(*command, **options):
    done = subprocess.run([str(word) for word in command], capture_output=True, text=True, **options)
    assert done.returncode == 0, f"{done.stdout[-4000:]}\n{done.stderr[-6000:]}"
    return done.stdout + done.stderr


def nvcc():
    home = os.environ.get("CUDA_HOME", "/usr/local/cuda")
    return shutil.which("nvcc") or shutil.which(f"{home}/bin/nvcc") or lacking("nvcc")


@functools.cache
def cuda_includes():
    settings = run(nvcc(), "--dryrun", "-c", ROOT / "csrc/cuda/gemm.cu")
    return tuple(
        f"-I{Path(path).resolve()}" for path in re.findall(r'"-I([^"]+)"', "".join(re.findall("INCLUDES=.*", settings)))
    )


def cublas():
    """The folder with `include/cublasLt.h` and the library: NVIDIA's wheel, or a whole toolkit."""
    wheels = (Path(folder, "nvidia", name) for folder in sys.path for name in ("cu13", "cublas"))
    folders = [*wheels, *(Path(flag[2:]).parent for flag in cuda_includes())]
    found = next((folder for folder in folders if (folder / "include/cublasLt.h").exists()), None)
    return found or lacking("cuBLAS: pip install --no-deps nvidia-cublas")


def linked(kernels, flags, *link_flags):
    """CUDA sources, built with the simulator. A file is named after all that went into it, so it is built once."""
    compiler, workers = ["g++", *FLAGS, *cuda_includes()], int(os.environ.get("MAX_JOBS") or os.cpu_count())
    jobs = [([*compiler, *flags, "-include", SIMULATOR / "simulator.h", "-x", "c++"], path) for path in kernels]
    jobs += [([*compiler, "-O2"], path) for path in sorted(SIMULATOR.glob("*.cpp"))]  # Sanitizers cannot follow fibers.
    CACHE.mkdir(parents=True, exist_ok=True)
    with (
        open(CACHE / f"{'sanitized' if flags == SANITIZED else 'plain'}.lock", "w") as lock,
        ThreadPoolExecutor(workers) as pool,
    ):
        fcntl.flock(lock, fcntl.LOCK_EX)  # Other test processes wait for this build, instead of repeating it.
        objects = list(pool.map(lambda job: _made([*job[0], "-c"], [job[1]], ".o"), jobs))
        return _made(["g++", *flags, *link_flags], objects, ".so" if link_flags else "")


@functools.cache
def simulator_path(flags):
    return linked(sorted((ROOT / "csrc/cuda").glob("*.cu")), flags, "-shared", "-Wl,--no-undefined")


@functools.cache
def simulator(flags):
    library = ctypes.CDLL(str(simulator_path(flags)))
    library.megafp8_cuda_kernels.restype = ctypes.c_size_t
    return library


def counter(library, name):
    """One of the simulator's exported integers, to read or set through `.value`."""
    return ctypes.c_int.in_dll(library, name)


def _made(command, inputs, suffix):
    folders = ROOT / "csrc", ROOT / "csrc/cuda", ROOT / "csrc/math", SIMULATOR
    headers = [path for folder in folders for path in sorted(folder.glob("*.h"))]
    digest = hashlib.sha256(repr((command, [path.read_bytes() for path in (*inputs, *headers)])).encode()).hexdigest()
    target = CACHE / f"{inputs[0].stem.split('-')[0]}-{digest[:16]}{suffix}"
    if not target.exists():
        partial = CACHE / f"{os.getpid()}-{target.name}"
        run(*command, *inputs, "-o", partial)
        partial.replace(target)
    return target
