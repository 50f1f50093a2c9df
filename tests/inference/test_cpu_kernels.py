"""Which kernel runs depends on the number of rows. The logits must not."""

import pytest
import torch

import megafp8
from tests import engines
from tests.reference import reference_logits
from tests.runs import GPT, LLAMA, config, relative_error, stored_state, train


@pytest.mark.parametrize("flags", [f"{GPT} --apply-layernorm-1p", f"{LLAMA} --qk-layernorm --apply-layernorm-1p"])
def test_logits_are_those_of_the_equations_for_any_number_of_rows(flags, corpus, tmp_path):
    """After steps that move every gain and bias. FP32 is within about 1e-6 of float64."""
    train(flags, corpus, "--lr 0.05 --norm-epsilon 0.1 --save", tmp_path)
    weights = {name: weight.double() for name, weight in stored_state(tmp_path, moments=False).items()}
    batch = engines.next_batch(engines.build(flags, corpus, "--micro-batch-size 4"))[0]
    expected = reference_logits(config(flags, corpus, "--norm-epsilon 0.1").model, weights, batch)
    model, tokens = megafp8.load_model(tmp_path), torch.tensor(batch.tokens)
    for samples, length in ((1, 2), (1, 16), (4, 16)):
        assert relative_error(model(tokens[:samples, :length]), expected[:samples, :length]) < 1e-5
