"""Whole training steps as callables: ours, and `transformers` with fused AdamW.

Both are described by the training flags. They start from the same weights and read the same random tokens, so their
losses agree up to rounding. A call returns once the loss is known, when a GPU may still be updating the weights.
"""

import itertools
import re
from collections.abc import Callable, Iterator

import numpy as np
import torch
import torch.distributed as dist
import torch.nn.functional as F

from megafp8 import Config
from megafp8.checkpoint.restore import restore
from megafp8.config import ModelConfig
from megafp8.config.checks import checked
from megafp8.data.loader import Microbatch
from megafp8.engine import Engine
from megafp8.engine.runtime import make_runtime
from megafp8.formats.huggingface.export_config import to_config
from megafp8.formats.huggingface.names import is_gpt2, tensor_map
from megafp8.kernels import Kernels
from megafp8.kernels.attention.definition import DryAttention
from megafp8.model import GPT, Runtime
from megafp8.model.init import initial_weights
from megafp8.model.outline import logical_shapes
from megafp8.model.runtime import DTYPES
from megafp8.optim import Rates
from megafp8.parallel import Box
from megafp8.parallel.control import Control

Step = Callable[[], float]  # Takes one optimizer step, and returns its loss.
LLAMA = """--swiglu --normalization RMSNorm --position-embedding-type rope --disable-bias-linear
    --untie-embeddings-and-output-weights --hidden-dropout 0 --attention-dropout 0"""
DEFAULTS = "--micro-batch-size 1 --train-iters 1 --lr 1e-4 --tokenizer-type NullTokenizer"


def settings(flags: str, device: torch.device, ranks: int = 1) -> Config:
    """`flags` give the sizes, `--vocab-size`, `--seq-length`, the batch sizes and the precision."""
    config = Config.from_args(f"{DEFAULTS} {flags}".split())
    kind = "cpu" if device.type == "cpu" else "cuda"
    return checked(config.replace(vocabulary=config.tokenizer.vocab_size, device=kind, world_size=ranks))


def step_tokens(config: Config) -> int:
    return (config.batch.global_batch_size or config.batch.micro_batch_size) * config.data.seq_length


def batches(config: Config) -> Iterator[list[Microbatch]]:
    """Fresh tokens for every step, so that nothing is memorised."""
    random, size, length = np.random.default_rng(0), config.batch.micro_batch_size, config.data.seq_length
    positions, mask = np.tile(np.arange(length), (size, 1)), np.ones((size, length), bool)
    shape, samples = (step_tokens(config) // (size * length), size, length + 1), itertools.count(step=size)
    while True:
        yield [
            Microbatch(text[:, :-1].copy(), text[:, 1:].copy(), positions, mask, first + np.arange(size), None)
            for text, first in zip(random.integers(config.model.vocabulary, size=shape), samples, strict=False)
        ]


def our_step(config: Config, device: torch.device, adapt: Callable[[Runtime], object] = id) -> Step:
    """`adapt` may swap kernels in place. On several ranks, the caller has made the process group."""
    ranks = config.parallel.world_size
    control = Control(dist.get_rank(), ranks, dist.new_group(backend="gloo")) if ranks > 1 else Control()
    runtime = make_runtime(config, device, control)
    adapt(runtime)
    engine = Engine(config, runtime)
    restore(engine, None, resumes=False)
    stream, rates = enumerate(batches(config), 1), Rates(config.rate.lr, config.rate.lr, config.rate.weight_decay)

    def step() -> float:
        iteration, microbatches = next(stream)
        outcome = engine.compute_gradients(microbatches[runtime.grid.dp.rank :: runtime.grid.dp.size], iteration)
        engine.apply(outcome, iteration, rates)
        return outcome.loss

    return step


def transformers_step(
    config: Config,
    device: torch.device,
    compiled: bool = True,
    adapt: Callable[[torch.nn.Module], object] = id,
    by_block: bool = False,
) -> Step:
    """FP32 weights under autocast, SDPA, and the loss compiled too. `adapt` may swap layers in place.

    Compiled `by_block`, all blocks share one graph, so a deep model starts as soon as a shallow one.
    """
    model, dtype, adam = _transformers_model(config, device), DTYPES[config.precision.dtype_name], config.optimizer
    adapt(model)
    matrices, vectors = [p for p in model.parameters() if p.dim() > 1], [p for p in model.parameters() if p.dim() == 1]
    groups = [dict(params=matrices, weight_decay=config.rate.weight_decay), dict(params=vectors, weight_decay=0.0)]
    optimizer = torch.optim.AdamW(groups, config.rate.lr, (adam.adam_beta1, adam.adam_beta2), adam.adam_eps, fused=True)

    def head(hidden: torch.Tensor, labels: torch.Tensor) -> torch.Tensor:
        return F.cross_entropy(model.lm_head(hidden).flatten(0, 1).float(), labels.flatten())

    def forward(tokens: torch.Tensor, labels: torch.Tensor) -> torch.Tensor:
        with torch.autocast(device.type, dtype, enabled=dtype != torch.float32):
            return head(model.model(input_ids=tokens, use_cache=False).last_hidden_state, labels)

    if compiled and by_block:
        head = torch.compile(head, dynamic=False)
        for block in model.model.layers:
            block.compile(dynamic=False)
    elif compiled:
        forward = torch.compile(forward, dynamic=False)
    stream = batches(config)

    def step() -> float:
        microbatches, total = next(stream), torch.zeros((), device=device)
        for tokens, labels in torch.from_numpy(np.array([(m.tokens, m.labels) for m in microbatches])).to(device):
            loss = forward(tokens, labels) / len(microbatches)
            loss.backward()
            total += loss.detach()
        torch.nn.utils.clip_grad_norm_(model.parameters(), adam.clip_grad)
        optimizer.step()
        optimizer.zero_grad()
        return total.item()

    return step


def _transformers_model(config: Config, device: torch.device) -> torch.nn.Module:
    import transformers  # Slow to import, and our own step should not pay for it in memory.

    assert not is_gpt2(config.model), "only the Llama families keep their matrices as we do"
    description = transformers.AutoConfig.for_model(**to_config(config.model), bos_token_id=0, eos_token_id=0)
    with device:
        model = transformers.AutoModelForCausalLM.from_config(description, attn_implementation="sdpa")
    meta = torch.device("meta")
    described = GPT(config, Runtime(meta, torch.float32, Kernels.select(meta, "reference"), DryAttention()))
    read, weights = initial_weights(described.parameters, config.random.seed, device), model.state_dict()
    for name, shape in logical_shapes(config.model).items():
        _place_of(name, weights, config.model).copy_(read(name, Box.whole(shape)))
    return model.train()


def _place_of(name: str, weights: dict[str, torch.Tensor], model: ModelConfig) -> torch.Tensor:
    """In memory, unlike on disk, every family calls its mixture `mlp`, and stacks its experts."""
    if not (found := re.fullmatch(r"(layers\.\d+)\.experts\.(\d+)\.(gate|up|down)\.weight", name)):
        return weights[tensor_map(model).key(name).replace("block_sparse_moe", "mlp")]
    layer, expert, part = found.groups()
    if part == "down":
        return weights[f"model.{layer}.mlp.experts.down_proj"][int(expert)]
    gate, up = weights[f"model.{layer}.mlp.experts.gate_up_proj"][int(expert)].chunk(2)
    return gate if part == "gate" else up
