"""Build the native extensions. Each is optional: without a compiler the package runs on its Python definitions.

docs/kernels.md lists the switches.
"""

import hashlib
import os
import platform
import re
import shlex
import shutil
import subprocess
import sys
import sysconfig
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pybind11
from setuptools import Extension, setup
from setuptools.command.build_ext import build_ext

KERNELS, INDICES = "megafp8.kernels._native", "megafp8.data._indices"
CXX = shlex.split(os.environ.get("CXX") or sysconfig.get_config_var("CXX") or "c++")
# No contraction and no fast mathematics: results round as the definitions' do, and NaN propagates.
FLAGS = ["-std=c++17", "-fPIC", "-fvisibility=hidden", "-ffp-contract=off", "-fno-math-errno", "-fno-strict-aliasing"]
PYTHON_FLAGS = ["-O2", f"-I{pybind11.get_include()}", f"-I{sysconfig.get_path('include')}"]
LINK_FLAGS = ["-shared", *(["-undefined", "dynamic_lookup"] if sys.platform == "darwin" else [])]
# The portable copy comes first, so that the linker keeps its version of any inline function that they share.
INSTRUCTION_SETS = [["-DWIDTH=128"]]
if platform.machine() == "x86_64":
    AVX2 = ["-mavx2", "-mfma", "-mf16c"]
    INSTRUCTION_SETS += [["-DWIDTH=256", *AVX2], ["-DWIDTH=512", *AVX2, "-mavx512bw", "-mavx512dq", "-mavx512vl"]]
CUDA_FLAGS = ["-std=c++17", "-O2", "--fmad=false", "--resource-usage", "-Xfatbin=-compress-all"]
CUDA_FLAGS += ["-Xcompiler=-fPIC,-fvisibility=hidden,-fno-strict-aliasing"]
# The runtime is linked in and hidden, so the extension imports without CUDA and never meets PyTorch's own copy.
CUDA_LINK_FLAGS = ["-lcudart_static", "-ldl", "-lrt", "-lpthread", "-Wl,--exclude-libs,libcudart_static.a"]
ARCHITECTURES = "8.0 8.9 9.0+PTX"
BLACKWELL, BLACKWELL_FROM = "10.0 12.0", (12, 8)  # Added by default where nvcc knows them.
FAMILIES = {"Turing": "7.5+PTX", "Ampere": "8.0 8.6+PTX", "Ada": "8.9+PTX", "Hopper": "9.0+PTX"}
FAMILIES["Blackwell"] = "10.0 12.0+PTX"
OBJECTS = Path("build/objects")  # Not pip's temporary folder, so that a second installation compiles nothing.


class BuildError(Exception):
    pass


def run(command, source=None):
    try:
        done = subprocess.run(command, input=source, capture_output=True, text=True)
    except OSError as error:
        raise BuildError(f"{command[0]}: {error.strerror}") from error
    if done.returncode:
        raise BuildError(f"{shlex.join(command)}\n{done.stdout}{done.stderr}")
    return done.stdout + done.stderr


def files(pattern):
    return sorted(str(path) for path in Path("csrc").glob(pattern))


def find_nvcc():
    if os.environ.get("MEGAFP8_CUDA") == "0" or sys.platform != "linux":
        return None
    homes = [os.environ[name] for name in ("CUDA_HOME", "CUDA_PATH") if os.environ.get(name)]
    candidates = [*(f"{home}/bin/nvcc" for home in homes), "nvcc", "/usr/local/cuda/bin/nvcc"]
    return next(filter(None, map(shutil.which, candidates)), None)


def wanted_architectures(nvcc_version):
    """`nvcc_version` is what `nvcc --version` prints."""
    release = re.search(r"release (\d+)\.(\d+)", nvcc_version)
    knows_blackwell = release and (int(release[1]), int(release[2])) >= BLACKWELL_FROM
    default = f"{ARCHITECTURES} {BLACKWELL}" if knows_blackwell else ARCHITECTURES
    return os.environ.get("TORCH_CUDA_ARCH_LIST") or default


def architecture_flags(text):
    """The sources use nothing newer than sm_89 has, so later cards share its PTX and the slow front end runs less."""
    flags = set()
    for entry in re.sub(r"[A-Z][a-z]+", lambda name: FAMILIES.get(name[0], name[0]), text).replace(";", " ").split():
        if not (match := re.fullmatch(r"(\d+)\.(\d)[af]?(\+PTX)*", entry)):
            raise BuildError(f"TORCH_CUDA_ARCH_LIST has {entry!r}. Write it like {ARCHITECTURES!r}.")
        number = int(match[1] + match[2])
        virtual = f"compute_{min(number, 89)}"
        flags |= {f"-gencode=arch={virtual},code={code}" for code in [f"sm_{number}", *([virtual] if match[3] else [])]}
    return sorted(flags)


def cuda_library_flags(nvcc):
    """Toolkits differ in their layout, and nvcc may be a link or a script, so it is asked."""
    settings = run([nvcc, "--dryrun", "-c", files("cuda/*.cu")[0]])
    return [*(word for line in re.findall(r"LIBRARIES=(.*)", settings) for word in shlex.split(line)), *CUDA_LINK_FLAGS]


def object_path(command, source, headers):
    """It is named after all that goes into it."""
    inputs = [source, *(path for pattern in ("*.h", *headers) for path in files(pattern))]
    contents = [command, run([command[0], "--version"]), *(Path(path).read_bytes() for path in inputs)]
    return OBJECTS / f"{Path(source).stem}-{hashlib.sha256(repr(contents).encode()).hexdigest()[:16]}.o"


class BuildNative(build_ext):
    """Compiles in parallel, and only what has changed."""

    def run(self):
        for folder in OBJECTS, Path(self.build_temp):
            folder.mkdir(parents=True, exist_ok=True)
        with ThreadPoolExecutor(int(os.environ.get("MAX_JOBS") or os.cpu_count() or 1)) as self.pool:
            for extension in self.extensions:
                try:
                    self.build_kernels() if extension.name == KERNELS else self.build_indices(extension.sources)
                except BuildError as error:
                    Path(self.get_ext_fullpath(extension.name)).unlink(missing_ok=True)  # It would be out of date.
                    self.warn(f"{extension.name} was not built, so slower Python code will run instead:\n{error}")

    def build_indices(self, sources):
        objects = [self.compile([*CXX, *FLAGS, *PYTHON_FLAGS], source, "data/*.h") for source in sources]
        self.link(INDICES, objects, [])

    def build_kernels(self):
        openmp = self.openmp_flags()
        compiler = [*CXX, *FLAGS, *openmp]
        binding = self.compile([*compiler, *PYTHON_FLAGS], "csrc/binding.cpp")
        cpu = [
            self.compile([*compiler, "-O2", "-Wno-psabi", *flags], "csrc/cpu/kernels.cpp", "math/*.h", "cpu/*.h")
            for flags in INSTRUCTION_SETS
        ]
        objects = [binding, *cpu]
        if nvcc := find_nvcc():
            try:
                return self.link_with_cuda(nvcc, objects, openmp)
            except BuildError as error:
                failure = error
        self.link(KERNELS, objects, openmp)
        if nvcc:
            self.warn(f"the CUDA kernels were not built, so a GPU will run slower PyTorch code instead:\n{failure}")

    def link_with_cuda(self, nvcc, objects, flags):
        """Leaves each kernel's registers and spills in `cuda-resources.txt`."""
        sources, headers = files("cuda/*.cu"), ("math/*.h", "cuda/*.h")
        command = [nvcc, *CUDA_FLAGS, *architecture_flags(wanted_architectures(run([nvcc, "--version"])))]
        quick = os.environ.get("MEGAFP8_QUICK_ARCH")
        if quick and not all(object_path(command, source, headers).exists() for source in sources):
            command = [nvcc, *CUDA_FLAGS, *architecture_flags(quick)]
        cuda = [self.compile(command, source, *headers) for source in sources]
        self.link(KERNELS, [*objects, *cuda], [*flags, *cuda_library_flags(nvcc)])
        reports = (Path(future.result()).with_suffix(".log").read_text() for future in cuda)
        Path(self.build_temp, "cuda-resources.txt").write_text("".join(reports))

    def openmp_flags(self):
        probe = "#include <omp.h>\nint main() { return omp_get_max_threads(); }"
        try:
            run([*CXX, "-fopenmp", "-x", "c++", "-", "-o", f"{self.build_temp}/openmp"], probe)
        except BuildError:
            self.warn("the compiler has no OpenMP, so the CPU kernels will use one thread")
            return []
        return ["-fopenmp"]

    def compile(self, command, source, *headers):
        """Start to compile `source`. The future gives the object's path."""
        target = object_path(command, source, headers)

        def job():
            if not target.exists():
                partial = target.with_suffix(f".{os.getpid()}.o")
                target.with_suffix(".log").write_text(run([*command, "-c", source, "-o", str(partial)]))
                partial.replace(target)
            return str(target)

        return self.pool.submit(job)

    def link(self, name, objects, flags):
        """Replace the library in one step, since a running process may have the old one mapped."""
        target = Path(self.get_ext_fullpath(name))
        target.parent.mkdir(parents=True, exist_ok=True)
        partial = target.with_name(f".{os.getpid()}.so")
        run([*CXX, *LINK_FLAGS, *(future.result() for future in objects), *flags, "-o", str(partial)])
        partial.replace(target)


extensions = [Extension(KERNELS, ["csrc/binding.cpp"], optional=True)]
if files("data/*.cpp"):
    extensions.append(Extension(INDICES, files("data/*.cpp"), optional=True))

setup(ext_modules=extensions, cmdclass={"build_ext": BuildNative})
