"""The cards that a plan can name, as data."""

import re
from dataclasses import dataclass

from megafp8.errors import UserError

MIB = 1 << 20
_UNITS = {"": 10**9, "gb": 10**9, "mb": 10**6, "gib": 1 << 30, "mib": MIB}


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
    per_node: int = 8
    block_scales: bool = False  # Whether its FP8 products take a scale for each block. If not, those are decoded.


GPUS = {
    "h100": Gpu("H100", 81_559 * MIB, 67, 989, 1979, 3350, 450, 50, block_scales=True),
    "h200": Gpu("H200", 143_771 * MIB, 67, 989, 1979, 4800, 450, 50, block_scales=True),
    "b200": Gpu("B200", 183_359 * MIB, 75, 2250, 4500, 7700, 900, 50),
    "a100-40": Gpu("A100 40GB", 40_960 * MIB, 19.5, 312, 0, 1555, 300, 25),
    "a100-80": Gpu("A100 80GB", 81_920 * MIB, 19.5, 312, 0, 2039, 300, 25),
    "a6000": Gpu("RTX A6000", 49_140 * MIB, 38.7, 155, 0, 768, 16, 3),
    "l40s": Gpu("L40S", 46_068 * MIB, 91.6, 362, 733, 864, 16, 6),
    "rtx4090": Gpu("RTX 4090", 24_564 * MIB, 82.6, 165, 330, 1008, 8, 1),
}
_ALIASES = {"a100": "a100-80", "4090": "rtx4090", "rtxa6000": "a6000"}


def gpu_named(name: str) -> Gpu:
    """Case, punctuation and a closing "GB" do not matter."""
    known = {_plain(key): gpu for key, gpu in GPUS.items()} | {alias: GPUS[key] for alias, key in _ALIASES.items()}
    if gpu := known.get(_plain(name).removesuffix("gb")):
        return gpu
    raise UserError(f"--gpu {name} is not a known card. Use one of {', '.join(GPUS)}, or give --gpu-memory.")


def gpu_like(device_name: str) -> Gpu:
    """The entry whose speeds best stand for a card that the driver calls this."""
    words = re.findall(r"[a-z0-9]+", device_name.lower())
    return next((gpu_named(word) for word in words if word in GPUS or word in _ALIASES), GPUS["h100"])


def memory_bytes(text: str) -> int:
    match = re.fullmatch(r"(\d+\.?\d*|\.\d+) *([gm]i?b)?", text.strip().lower())
    if not match or not (count := int(float(match[1]) * _UNITS[match[2] or ""])):
        raise UserError(f"--gpu-memory {text} is not a size. Give gigabytes, as in 48, or a unit, as in 24GiB.")
    return count


def _plain(name: str) -> str:
    return re.sub(r"[^a-z0-9]", "", name.lower())
