"""YaRN, settings by layer and the FP32 stream on a GPU, held to the same runs on the CPU's definitions."""

import pytest
import torch

import megafp8
from tests.inference.test_cache import PROMPTS, decode
from tests.runs import EVERYTHING, relative_error, train
from tests.test_on_gpu import CARD, CPU, MODELS, PRECISIONS, gradients

pytestmark = pytest.mark.gpu

DEVICE = "cuda"
SETTINGS = """--position-embedding-type yarn --rotary-scaling-factor 4 --yarn-original-max-position-embeddings 20
    --window-size 9,0 --window-attn-skip-freq 2 --no-rope-freq [1,0] --fp32-residual-connection
    --train-iters 1 --clip-grad 0"""


@pytest.fixture(scope="module")
def start(corpus, tmp_path_factory):
    """The flags of a run from fixed weights, and its gradients in FP32."""
    first, exact = (tmp_path_factory.mktemp(name) for name in ("first", "exact"))
    flags = f"{MODELS['gpt']} {SETTINGS} {corpus}"
    train(flags, CPU, "--save", first)
    train(flags, CPU, "--pretrained-checkpoint", first, "--save", exact)
    return f"{flags} --pretrained-checkpoint {first}", gradients(exact)


@pytest.mark.parametrize(("precision", "more"), [("bf16", EVERYTHING), ("tensorwise", ""), ("blockwise", "")])
def test_gradients_are_as_exact_as_the_cpu_s(precision, more, start, tmp_path):
    """Fused attention rounds its weights and their gradient, which the definition keeps in FP32."""
    flags, exact = start
    for name, device in ("cpu", CPU), ("card", f"{CARD} {more}"):
        train(flags, PRECISIONS[precision], device, "--save", tmp_path / name)
    ours, theirs = (relative_error(gradients(tmp_path / name), exact) for name in ("card", "cpu"))
    assert ours < 2 * theirs


def test_generation_keeps_each_layer_s_window(start, monkeypatch):
    model = megafp8.load_model(start[0].split()[-1], torch.bfloat16).to(DEVICE)
    assert 1 in decode(model, PROMPTS["ragged"], monkeypatch, tolerance=0.03)
