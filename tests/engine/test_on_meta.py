"""Whole steps on `meta` tensors. They have no values, so any read by the host fails, as it would stall a GPU."""

from unittest.mock import patch

import numpy as np
import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

from megafp8.config.checks import checked
from megafp8.data.loader import Microbatch
from megafp8.engine import Engine
from megafp8.engine.layer_statistics import LayerStatistics
from megafp8.kernels import Kernels
from megafp8.kernels.attention.definition import BlockedAttention
from megafp8.kernels.attention.libraries import LIBRARIES, LibraryAttention
from megafp8.model import Runtime
from megafp8.model.runtime import DTYPES
from megafp8.optim import Rates
from megafp8.parallel import Grid, Totals
from tests.extension.zoo import RANDOM
from tests.runs import EVERYTHING, GPT, LLAMA, config

META, aten = torch.device("meta"), torch.ops.aten
(FLASH,) = (library for library in LIBRARIES if library.name == "PyTorch flash")
DROPOUT = "--hidden-dropout 0.1 --attention-dropout 0.1"
LEAN = "--use-precision-aware-optimizer --main-grads-dtype bf16 --exp-avg-dtype fp8 --exp-avg-sq-dtype fp8"
RECIPES = {
    "fp16": "--fp16",
    "bf16": "--bf16",
    "tensorwise": f"--bf16 --fp8-format hybrid --fp8-param-gather {LEAN}",
    "delayed": "--bf16 --fp8-format hybrid --fp8-recipe delayed --fp8-amax-history-len 4 --fp8-weight-cache",
    "blockwise": "--bf16 --fp8-format e4m3 --fp8-recipe blockwise --grad-reduce-in-bf16",
}
TP, PP = "--tensor-model-parallel-size", "--pipeline-model-parallel-size"
LAYOUTS = {  # The flags, the world's size, and the ranks to try.
    "one": (f"{GPT} {DROPOUT} --recompute-granularity full", 1, [0]),
    "dp": (f"{LLAMA} --use-distributed-optimizer --global-batch-size 16 --reset-attention-mask", 4, [3]),
    "tp, cp": (f"{LLAMA} {TP} 2 --sequence-parallel --context-parallel-size 2 --qk-layernorm", 4, [3]),
    "tp overlap": (f"{LLAMA} {TP} 4 --sequence-parallel --tp-comm-overlap", 4, [1]),
    "tp, pp": (f"{GPT} {TP} 2 {PP} 2 --num-layers 4 --num-virtual-stages-per-pipeline-rank 2", 4, [0, 3]),
    "sharded, offloaded": (f"{GPT} {PP} 2 --num-layers 4 --use-megatron-fsdp {EVERYTHING}", 4, [0, 3]),
    "extension": (
        f"{LLAMA} {TP} 2 --sequence-parallel --context-parallel-size 2 --reset-attention-mask {RANDOM}",
        4,
        [3],
    ),
}


class OneDevice(TorchDispatchMode):
    """Refuses what CUDA refuses and `meta` allows, and any copy from the host that would wait for the stream."""

    allows_waits = False

    @classmethod
    def _should_skip_dynamo(cls):
        return False

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        kwargs = kwargs or {}
        tensors = [x for x in tree_leaves((args, kwargs)) if isinstance(x, torch.Tensor)]
        on_host = [x for x in tensors if not x.is_meta]
        if func is aten._to_copy.default and on_host and kwargs.get("device") == META:
            assert kwargs.get("non_blocking") or self.allows_waits, "a copy from the host waits for the stream"
        elif func is aten.copy_.default:  # Here even a single number is a transfer.
            assert len(on_host) != 1, "aten.copy_ mixes devices"
        elif len(on_host) < len(tensors):
            assert not any(x.dim() for x in on_host), f"{func} mixes devices"
        return func(*args, **kwargs)


def engine_on_meta(flags, world_size=1, rank=0, definitions=False):
    """Kernels are either their definitions, or only the validator, which sees every tensor's device."""
    settings = checked(config(flags).replace(world_size=world_size, vocabulary=67, device="cuda"))
    kernels = Kernels.select(META, "auto")
    attention = LibraryAttention(FLASH, deterministic=False)
    if definitions:
        kernels = Kernels.of(lambda definition: definition, META, "definitions")
        attention = BlockedAttention(kernels)
    grid = Grid.build(settings.parallel, settings.model.kv_heads, rank)
    return Engine(settings, Runtime(META, DTYPES[settings.precision.dtype_name], kernels, attention, grid))


def reads_in_two_steps_and_an_evaluation(engine, microbatches=2):
    settings = engine.config
    tokens = np.zeros((2, settings.data.seq_length), np.int64)
    starts = np.array([0, 5, 16, 32], np.int32) if settings.data.reset_attention_mask else None
    batch = [Microbatch(tokens, tokens, tokens, tokens == 0, np.arange(2), starts)] * microbatches
    with OneDevice() as mode, patch.object(Totals, "read_with", autospec=True, side_effect=Totals.read_with) as read:
        for step in 1, 2:
            mode.allows_waits = step == 1  # The first sends the rotary table.
            engine.apply(engine.compute_gradients(batch, step), step, Rates(1e-3, 1e-3, 0.1))
        engine.evaluate(batch[:1])
    return read.call_count


@pytest.mark.parametrize("layout", LAYOUTS)
@pytest.mark.parametrize("recipe", RECIPES)
def test_a_step_reads_the_device_once_and_keeps_every_tensor_on_it(recipe, layout):
    flags, world_size, ranks = LAYOUTS[layout]
    for rank in ranks:
        engine = engine_on_meta(f"{flags} {RECIPES[recipe]}", world_size, rank)
        assert reads_in_two_steps_and_an_evaluation(engine) == 3
        assert not (history := engine.model.fp8.history) or history.primed


@pytest.mark.slow
@pytest.mark.parametrize("recipe", ["bf16", "tensorwise", "blockwise"])
def test_so_does_a_step_on_the_definitions_that_a_gpu_falls_back_to(recipe):
    flags = f"{LLAMA} --num-layers 1 {DROPOUT} --reset-attention-mask --window-size 3,0 --seq-length 16"
    engine = engine_on_meta(f"{flags} {RECIPES[recipe]}", definitions=True)
    assert reads_in_two_steps_and_an_evaluation(engine, microbatches=1) == 3


@pytest.mark.parametrize("flags", ["--no-fp8-wgrad", "--fp8-recipe blockwise", f"--fp8-recipe delayed {EVERYTHING}"])
def test_so_does_a_step_with_padded_gemms_and_statistics(flags):
    engine = engine_on_meta(f"{GPT} --num-layers 1 --seq-length 17 --bf16 --fp8-format e4m3 {flags}")
    with engine.observed_by(LayerStatistics(engine)):
        assert reads_in_two_steps_and_an_evaluation(engine, microbatches=1) == 3


@pytest.mark.parametrize(
    "fault",
    [
        lambda x: x.sum().item(),
        lambda x: x[x > 0],
        lambda x: x.cpu(),
        lambda x: x @ torch.ones(4, 4),
        lambda x: x.index_select(0, torch.tensor([1])),
        lambda x: x.copy_(torch.ones(4, 4)),
        lambda x: torch.ones(4).to(META),
    ],
    ids=["item", "mask", "download", "product", "indices", "copy", "upload"],
)
def test_these_faults_would_be_seen(fault):
    x = torch.ones(4, 4, device=META)
    with OneDevice(), pytest.raises((AssertionError, RuntimeError, NotImplementedError)):
        fault(x)
