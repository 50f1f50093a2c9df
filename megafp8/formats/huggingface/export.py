"""Write any checkpoint as a Hugging Face model, a bounded chunk at a time."""

import dataclasses
import functools
import itertools
import json
import math
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import torch
from huggingface_hub import split_state_dict_into_shards_factory
from torch import Tensor

from megafp8.checkpoint.interface import Checkpoint
from megafp8.checkpoint.lazy import Lazy, concatenated, new_chunk, row_chunks, stripes
from megafp8.checkpoint.new_folder import staged_folder
from megafp8.checkpoint.restore import weight_reader
from megafp8.checkpoint.tensor_file import write_tensors
from megafp8.config import Config, ModelConfig
from megafp8.errors import UserError
from megafp8.extension.definition import NO_EXTENSION
from megafp8.files import write_synced
from megafp8.formats.exporting import finite, require_exportable, shared_dtype, written_dtype
from megafp8.formats.huggingface import fp8
from megafp8.formats.huggingface.experts import family_of
from megafp8.formats.huggingface.export_config import dropout_config, to_config
from megafp8.formats.huggingface.export_generation import generation_config, token_ids
from megafp8.formats.huggingface.export_tokenizer import tokenizer_files
from megafp8.formats.huggingface.names import is_gpt2, tensor_map
from megafp8.formats.huggingface.reader import CONFIG
from megafp8.formats.tensor_map import split_name
from megafp8.model.outline import bf16_linears, linear_layers, logical_shapes
from megafp8.model.runtime import DTYPES
from megafp8.parallel import Box
from megafp8.tokenizer.carried import GENERATION
from megafp8.tokenizer.tokenizers import Tokenizer


class _Entry(NamedTuple):
    """Tensors that go into one file: a weight, and its scales if it has any."""

    layout: list[tuple[str, torch.dtype, tuple[int, ...]]]
    chunks: Iterator[Tensor]  # Nothing is read until these are asked for.

    def size_bytes(self) -> int:
        return sum(math.prod(shape) * dtype.itemsize for _, dtype, shape in self.layout)


def export(
    checkpoint: Checkpoint,
    tokenizer: Tokenizer | None,
    folder: Path,
    dtype: str | None,
    shard_bytes: int,
    bf16_layers: Sequence[str] = (),
) -> dict[str, Any]:
    """Fill a new or empty folder, and return its configuration. Without `dtype`, no weight is rounded.

    Under "fp8" the blocks' matrices are in FP8, but for those of the `bf16_layers`, and all else is in BF16.
    """
    require_exportable(checkpoint, tokenizer, "Hugging Face")
    model, config = checkpoint.model, to_config(checkpoint.model)
    if checkpoint.dropouts:
        config |= dropout_config(model, checkpoint.dropouts)
    plain_dtype = DTYPES["bf16" if dtype == "fp8" else dtype] if dtype else _exact_dtype(checkpoint)
    config |= token_ids(checkpoint, tokenizer)
    config["dtype"] = config["torch_dtype"] = str(plain_dtype).removeprefix("torch.")  # For transformers 5 and 4.
    files = tokenizer_files(tokenizer, config["model_type"]) if tokenizer else {}
    tensors = _tensors(checkpoint, plain_dtype)
    entries = {key: _Entry([(key, tensor.dtype, tensor.shape)], _chunks(tensor)) for key, tensor in tensors.items()}
    if dtype == "fp8":
        cast, kept = _linear_keys(model, bf16_layers)
        matrices = {key: tensors[key] for key in cast}
        form = fp8.form_for(matrices.values())
        config["quantization_config"] = form.config_without(_modules(kept))
        entries |= {key: _in_fp8(key, matrix, form) for key, matrix in matrices.items()}
    split = split_state_dict_into_shards_factory(
        entries,
        get_storage_size=_Entry.size_bytes,
        filename_pattern="model{suffix}.safetensors",
        max_shard_size=shard_bytes,
    )
    if split.is_sharded:
        places = {key: split.tensor_to_filename[name] for name, entry in entries.items() for key, *_ in entry.layout}
        index = {"metadata": split.metadata, "weight_map": places}
        files["model.safetensors.index.json"] = _json(index)
    files |= {GENERATION: generation_config(checkpoint, tokenizer), CONFIG: _json(config)}
    with staged_folder(folder, last=CONFIG) as scratch:
        for file, keys in split.filename_to_tensors.items():
            layout = [line for key in keys for line in entries[key].layout]
            write_tensors(scratch / file, layout, itertools.chain.from_iterable(entries[key].chunks for key in keys))
        for file, data in files.items():
            write_synced(scratch / file, data)
    return config


def _exact_dtype(checkpoint: Checkpoint) -> torch.dtype:
    """A gain that has 1 added needs more bits than it had."""
    return torch.float32 if checkpoint.model.apply_layernorm_1p else shared_dtype(checkpoint)


def _tensors(checkpoint: Checkpoint, dtype: torch.dtype) -> dict[str, Lazy]:
    """The weights under Hugging Face's names and in its layouts. They will be cast to `dtype` once read."""
    stored = checkpoint.model
    model = dataclasses.replace(stored, apply_layernorm_1p=False)
    if is_gpt2(model):  # That family always has biases.
        model = dataclasses.replace(model, disable_bias_linear=False)
    if model.num_experts and family_of(model) == "glm4_moe":  # And that one an expert bias.
        model = dataclasses.replace(model, moe_router_enable_expert_bias=True)
    reader = weight_reader(checkpoint, model)
    present = logical_shapes(stored)
    logical = {}
    for name, shape in logical_shapes(model).items():
        read = functools.partial(reader, name) if name in present else _zeros
        logical[name] = Lazy(shape, written_dtype(name, dtype), read)
        if model.rotary_size and model.rotary_interleaved and split_name(name).part in ("q", "k", "q_norm", "k_norm"):
            logical[name] = _paired_by_halves(logical[name], model.head_size, model.rotary_size)
    return {key: finite(key, tensor) for key, tensor in tensor_map(model).stored(logical).items()}


def _zeros(box: Box) -> Tensor:
    return torch.zeros(box.size)


def _paired_by_halves(tensor: Lazy, head_size: int, turned: int) -> Lazy:
    """Of each head's `turned` rows, the even rows and then the odd ones: the pairs that Hugging Face's RoPE turns."""

    def reordered(head: Lazy) -> Lazy:
        def read(box: Box) -> Tensor:
            rows = head.read(Box((0, *box.start[1:]), (head_size, *box.size[1:])))
            return torch.cat([rows[0:turned:2], rows[1:turned:2], rows[turned:]])[box.slices()[0]]

        return dataclasses.replace(head, read=read)

    rows = tensor.shape[0]
    heads = [stripes(tensor, first=first, rows=head_size, period=rows) for first in range(0, rows, head_size)]
    return concatenated([reordered(head) for head in heads], axis=0)


def _chunks(tensor: Lazy) -> Iterator[Tensor]:
    for box in row_chunks(tensor.shape):
        yield new_chunk(box.size, tensor.dtype).copy_(tensor.read(box))


def _linear_keys(model: ModelConfig, bf16_layers: Sequence[str]) -> tuple[list[str], list[str]]:
    """Of the blocks' matrices: those to be cast, and the rest, such as those of the layers that the patterns name."""
    if is_gpt2(model):
        raise UserError(
            "A GPT-2 model cannot be exported with --dtype fp8: transformers keeps its matrices in Conv1D layers, "
            "for which no FP8 form is loaded. Use --dtype bf16."
        )
    config = Config.of_model(model, NO_EXTENSION).replace(bf16_layers=tuple(bf16_layers))
    table, named = tensor_map(model), set(bf16_linears(config))
    # Servers fuse a layer's routed experts into one module, which is in FP8 as a whole or not at all.
    fused = tuple(linear.rpartition(".")[0] + "." for linear in named if ".experts." in linear)
    cast: list[str] = []
    kept: list[str] = []
    for linear, weights in linear_layers(config).items():
        (kept if linear in named or linear.startswith(fused) else cast).extend(map(table.key, weights))
    if not cast:
        raise UserError(
            f"--bf16-layers {' '.join(bf16_layers)} leaves no layer in FP8. Narrow it, or use --dtype bf16."
        )
    routers = [name for name in logical_shapes(model) if name.endswith((".router.weight", ".shared_gate.weight"))]
    return cast, [*kept, *map(table.key, routers)]


def _modules(keys: list[str]) -> list[str]:
    """Those that have these matrices. transformers 5 has a layer's experts in one, named alike in any family."""
    modules = [key.removesuffix(".weight") for key in keys]
    layers = dict.fromkeys(module.split(".")[2] for module in modules if ".experts." in module)
    return [*modules, *(f"model.layers.{layer}.mlp.experts" for layer in layers)]


def _in_fp8(key: str, matrix: Lazy, form: fp8.Form) -> _Entry:
    scales = (key + form.scale_suffix, torch.float32, form.block.grid(matrix.shape))
    return _Entry([(key, fp8.E4M3, matrix.shape), scales], fp8.encoded(matrix, form))


def _json(content: dict[str, Any]) -> bytes:
    return f"{json.dumps(content, indent=2)}\n".encode()
