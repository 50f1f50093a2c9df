"""The table of cards."""

import pytest

from megafp8.hardware import gpu_like, peak_bf16_tflops


@pytest.mark.parametrize(
    ("device_name", "peak"),
    [
        ("NVIDIA H100 80GB HBM3", 989),
        ("NVIDIA H100 PCIe", 756),
        ("NVIDIA H100 NVL", 835),
        ("NVIDIA H200", 989),
        ("NVIDIA H200 NVL", 835),
        ("NVIDIA GH200 480GB", 989),
        ("NVIDIA A100-SXM4-40GB", 312),
        ("NVIDIA A100 80GB PCIe", 312),
        ("NVIDIA L40S", 362),
        ("NVIDIA L40", None),
        ("NVIDIA RTX A1000", None),
        ("Tesla T4", None),
        ("", None),
    ],
)
def test_a_card_has_its_data_sheets_peak_and_an_unknown_one_has_none(device_name, peak):
    assert peak_bf16_tflops(device_name) == peak


def test_an_a6000_is_planned_at_the_size_that_error_correction_leaves():
    assert gpu_like("NVIDIA RTX A6000").memory_bytes == 46_068 * 2**20
