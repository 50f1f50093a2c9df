"""The cards that megafp8 knows, as data: for plans, and for a run's MFU."""

import re
from dataclasses import dataclass
from typing import NamedTuple

from megafp8.errors import UserError

MIB = 1 << 20
_UNITS = {"": 10**9, "gb": 10**9, "mb": 10**6, "gib": 1 << 30, "mib": MIB}


class Variant(NamedTuple):
    """Another build of a card, with a lower peak."""

    driver_name: str
    bf16_tflops: float


@dataclass(frozen=True)
class Gpu:
    """Rates are the maker's nominal ones, without sparsity. Links count one direction."""

    name: str
    memory_bytes: int  # As nvidia-smi shows it.
    fp32_tflops: float
    bf16_tflops: float
    fp8_tflops: float  # 0 without FP8 tensor cores.
    memory_gb_per_second: float
    link_gb_per_second: float  # To a GPU of the same node: NVLink, or PCIe through the host.
    network_gb_per_second: float  # Each GPU's share of its node's network.
    host_gb_per_second: float = 32  # To the host's memory, over PCIe 4 or, at 64, PCIe 5.
    per_node: int = 8
    block_scales: bool = False  # Whether its FP8 products take a scale for each block. If not, those are decoded.
    capability: int = 8  # The first number of its compute capability, which says what grouped products it has.
    driver_name: str | None = None  # The part of the driver's name that tells this card. Without it, a run has no MFU.
    variants: tuple[Variant, ...] = ()


GPUS = {
    "h100": Gpu(
        name="H100",
        memory_bytes=81_559 * MIB,
        fp32_tflops=67,
        bf16_tflops=989,
        fp8_tflops=1979,
        memory_gb_per_second=3350,
        link_gb_per_second=450,
        network_gb_per_second=50,
        host_gb_per_second=64,
        block_scales=True,
        capability=9,
        driver_name="H100",
        variants=(Variant("H100 PCIe", bf16_tflops=756), Variant("H100 NVL", bf16_tflops=835)),
    ),
    "h200": Gpu(
        name="H200",
        memory_bytes=143_771 * MIB,
        fp32_tflops=67,
        bf16_tflops=989,
        fp8_tflops=1979,
        memory_gb_per_second=4800,
        link_gb_per_second=450,
        network_gb_per_second=50,
        host_gb_per_second=64,
        block_scales=True,
        capability=9,
        driver_name="H200",
        variants=(Variant("H200 NVL", bf16_tflops=835),),
    ),
    "b200": Gpu(
        name="B200",
        memory_bytes=183_359 * MIB,
        fp32_tflops=75,
        bf16_tflops=2250,
        fp8_tflops=4500,
        memory_gb_per_second=7700,
        link_gb_per_second=900,
        network_gb_per_second=50,
        host_gb_per_second=64,
        capability=10,
    ),
    "a100-40": Gpu(
        name="A100 40GB",
        memory_bytes=40_960 * MIB,
        fp32_tflops=19.5,
        bf16_tflops=312,
        fp8_tflops=0,
        memory_gb_per_second=1555,
        link_gb_per_second=300,
        network_gb_per_second=25,
        driver_name="A100",
    ),
    "a100-80": Gpu(
        name="A100 80GB",
        memory_bytes=81_920 * MIB,
        fp32_tflops=19.5,
        bf16_tflops=312,
        fp8_tflops=0,
        memory_gb_per_second=2039,
        link_gb_per_second=300,
        network_gb_per_second=25,
        driver_name="A100",
    ),
    "a6000": Gpu(
        name="RTX A6000",
        memory_bytes=46_068 * MIB,  # With error correction on, as servers have it.
        fp32_tflops=38.7,
        bf16_tflops=155,
        fp8_tflops=0,
        memory_gb_per_second=768,
        link_gb_per_second=16,
        network_gb_per_second=3,
    ),
    "l40s": Gpu(
        name="L40S",
        memory_bytes=46_068 * MIB,
        fp32_tflops=91.6,
        bf16_tflops=362,
        fp8_tflops=733,
        memory_gb_per_second=864,
        link_gb_per_second=16,
        network_gb_per_second=6,
        driver_name="L40S",
    ),
    "rtx4090": Gpu(
        name="RTX 4090",
        memory_bytes=24_564 * MIB,
        fp32_tflops=82.6,
        bf16_tflops=165,
        fp8_tflops=330,
        memory_gb_per_second=1008,
        link_gb_per_second=8,
        network_gb_per_second=1,
    ),
}
_ALIASES = {"a100": "a100-80", "4090": "rtx4090", "rtxa6000": "a6000"}


def gpu_named(name: str) -> Gpu:
    """Case, punctuation and a closing "GB" do not matter."""
    wanted = _plain(name).removesuffix("gb")
    if wanted in _ALIASES:
        return GPUS[_ALIASES[wanted]]
    for key, gpu in GPUS.items():
        if _plain(key) == wanted:
            return gpu
    raise UserError(f"--gpu {name} is not a known card. Use one of {', '.join(GPUS)}, or give --gpu-memory.")


def gpu_like(device_name: str) -> Gpu:
    """The entry whose speeds best stand for a card that the driver calls this."""
    for word in re.findall(r"[a-z0-9]+", device_name.lower()):
        if word in GPUS or word in _ALIASES:
            return gpu_named(word)
    return GPUS["h100"]


def peak_bf16_tflops(device_name: str) -> float | None:
    """The peak of a card that the driver calls this. Unlike `gpu_like`, it takes no other card for an unknown one."""
    for gpu in GPUS.values():
        for variant in gpu.variants:
            if variant.driver_name in device_name:
                return variant.bf16_tflops
        if gpu.driver_name and re.search(rf"{gpu.driver_name}(?!\d)", device_name):  # An A1000 is no A100.
            return gpu.bf16_tflops
    return None


def memory_bytes(text: str) -> int:
    match = re.fullmatch(r"(?P<number>\d{1,15}(\.\d*)?|\.\d+) *(?P<unit>[gm]i?b|)", text.strip().lower())
    count = int(float(match["number"]) * _UNITS[match["unit"]]) if match else 0
    if not count:
        raise UserError(f"--gpu-memory {text} is not a size. Give gigabytes, as in 48, or a unit, as in 24GiB.")
    return count


def _plain(name: str) -> str:
    return re.sub(r"[^a-z0-9]", "", name.lower())
