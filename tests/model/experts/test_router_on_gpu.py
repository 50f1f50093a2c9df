"""The router on a GPU's kernels, against float64."""

import pytest
import torch

from tests.model.experts.test_router import ROUTINGS, assert_step_follows_the_equations

pytestmark = pytest.mark.gpu

DEVICE = "cuda"


@pytest.mark.parametrize("flags", [ROUTINGS[index] for index in (1, 7, 10, 12)])
def test_choices_weights_losses_and_gradients_follow_the_equations(flags):
    assert_step_follows_the_equations(flags, 5e-3, device=torch.device(DEVICE), dtype=torch.bfloat16, mode="auto")
