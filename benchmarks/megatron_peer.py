"""A training step of `megatron-core`: its GPT model with the local layers, its DDP wrapper and its optimizer."""

import contextlib
import functools
from collections.abc import Callable
from typing import Any

import torch
import torch.nn.functional as F

from benchmarks.steppers import Step, batches
from megafp8 import Config


def megatron_step(config: Config, device: torch.device) -> Step:
    """It reads the same tokens as our step, but draws its own weights."""
    if device.type == "cpu":
        pretend_to_be_a_gpu()
    from megatron.core import parallel_state, tensor_parallel
    from megatron.core.distributed import DistributedDataParallel, DistributedDataParallelConfig, finalize_model_grads
    from megatron.core.optimizer import OptimizerConfig, get_megatron_optimizer

    parallel, bf16, length = config.parallel, config.precision.bf16, config.data.seq_length
    parallel_state.initialize_model_parallel(parallel.tp)
    if device.type == "cuda":
        tensor_parallel.model_parallel_cuda_manual_seed(0)
    sharded = dict(use_distributed_optimizer=parallel.use_distributed_optimizer)
    module = _model(config).to(device, torch.bfloat16 if bf16 else torch.float32)
    model = DistributedDataParallel(
        module.config, DistributedDataParallelConfig(grad_reduce_in_fp32=True, **sharded), module
    )
    rates = dict(lr=config.rate.lr, weight_decay=config.rate.weight_decay, clip_grad=config.optimizer.clip_grad)
    settings = OptimizerConfig(bf16=bf16, params_dtype=module.config.params_dtype, **rates, **sharded)
    optimizer, stream = get_megatron_optimizer(settings, [model]), batches(config)
    future = torch.ones(1, 1, length, length, dtype=torch.bool, device=device).triu(1)

    def step() -> float:
        model.zero_grad_buffer()
        optimizer.zero_grad()
        own, total = next(stream)[parallel_state.get_data_parallel_rank() :: parallel.dp], 0.0
        for batch in own:
            arrays = batch.tokens, batch.position_ids, batch.labels
            tokens, positions, labels = (torch.from_numpy(array).to(device) for array in arrays)
            loss = model(tokens, positions, future, labels=labels).float().mean() / len(own)
            loss.backward()
            total += loss.detach()
        finalize_model_grads([model])
        optimizer.step()
        return float(total)

    return step


def _model(config: Config) -> torch.nn.Module:
    from megatron.core.models.gpt import GPTModel
    from megatron.core.models.gpt.gpt_layer_specs import get_gpt_layer_local_spec
    from megatron.core.transformer import TransformerConfig

    sizes, bf16 = config.model, config.precision.bf16
    described = TransformerConfig(
        num_layers=sizes.num_layers,
        hidden_size=sizes.hidden_size,
        ffn_hidden_size=sizes.ffn_size,
        num_attention_heads=sizes.num_attention_heads,
        num_query_groups=sizes.kv_heads,
        normalization="RMSNorm",
        gated_linear_unit=True,
        activation_func=F.silu,
        bias_activation_fusion=True,
        add_bias_linear=False,
        hidden_dropout=0.0,
        attention_dropout=0.0,
        bf16=bf16,
        params_dtype=torch.bfloat16 if bf16 else torch.float32,
        use_cpu_initialization=True,
        tensor_model_parallel_size=config.parallel.tp,
    )
    layers = get_gpt_layer_local_spec(normalization="RMSNorm")
    return GPTModel(described, layers, sizes.vocabulary, config.data.seq_length, position_embedding_type="rope")


def pretend_to_be_a_gpu() -> None:
    """The four places where it assumes CUDA. None of them changes its arithmetic."""

    def on_cpu(make: Callable[..., torch.Tensor]) -> Callable[..., torch.Tensor]:
        @functools.wraps(make)
        def moved(*arguments: Any, **options: Any) -> torch.Tensor:
            return make(*arguments, **options | ({"device": "cpu"} if options.get("device") == "cuda" else {}))

        return moved

    def type_name(x: torch.Tensor, *arguments: Any, real: Callable[..., Any] = torch.Tensor.type) -> Any:
        return real(x, *arguments) if arguments else real(x).replace("torch.", "torch.cuda.")

    torch.cuda.current_device = lambda: "cpu"
    torch.zeros, torch.ones, torch.tensor = map(on_cpu, (torch.zeros, torch.ones, torch.tensor))
    torch.Tensor.type = type_name
    from megatron.core.tensor_parallel.random import CudaRNGStatesTracker

    CudaRNGStatesTracker.fork = lambda *arguments: contextlib.nullcontext()  # Sound only without dropout.
