"""Write any checkpoint as a Hugging Face model, a bounded chunk at a time."""

import contextlib
import dataclasses
import functools
import json
import math
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import torch
from huggingface_hub import split_state_dict_into_shards_factory
from torch import Tensor

from megafp8.checkpoint.interface import Checkpoint
from megafp8.checkpoint.lazy import Lazy, concatenated, new_chunk, row_chunks, stripes, transposed
from megafp8.checkpoint.new_folder import staged_folder
from megafp8.checkpoint.restore import weight_reader
from megafp8.checkpoint.tensor_file import write_tensors
from megafp8.errors import UserError
from megafp8.files import write_synced
from megafp8.formats.foreign import split_name
from megafp8.formats.huggingface.config import is_gpt2, tensor_name, to_config
from megafp8.formats.huggingface.export_tokenizer import tokenizer_files
from megafp8.formats.huggingface.reader import CONFIG
from megafp8.model.outline import logical_shapes
from megafp8.parallel import Box
from megafp8.tokenizer.chat import ChatTemplate
from megafp8.tokenizer.templates import own_template
from megafp8.tokenizer.tokenizers import Tokenizer


def export(
    checkpoint: Checkpoint, tokenizer: Tokenizer | None, folder: Path, dtype: torch.dtype | None, shard_bytes: int
) -> dict[str, Any]:
    """Fill a new or empty folder, and return its configuration. Without `dtype`, no weight is rounded."""
    if (record := checkpoint.extension) and record.blocks:
        layers = dict.fromkeys(" + ".join(block) for block in record.blocks)
        raise UserError(
            f"{checkpoint.path} has blocks from the extension {record.name} ({'; '.join(layers)}), which no Hugging "
            "Face architecture can express. Run it with megafp8.load_model(path, extension=...) instead."
        )
    model, config = checkpoint.model, to_config(checkpoint.model)
    if tokenizer and tokenizer.vocab_size > model.vocabulary:
        raise UserError(
            f"The tokenizer has {tokenizer.vocab_size} tokens, but the checkpoint has only {model.vocabulary}. "
            "Use its own tokenizer."
        )
    if dtype is None:
        dtype = _exact_dtype(checkpoint)
    special = _special_tokens(tokenizer)
    config |= special
    config["dtype"] = config["torch_dtype"] = str(dtype).removeprefix("torch.")  # For transformers 5 and 4.
    files = tokenizer_files(tokenizer) if tokenizer else {}
    tensors = _tensors(checkpoint, dtype)
    split = split_state_dict_into_shards_factory(
        tensors,
        get_storage_size=lambda tensor: math.prod(tensor.shape) * tensor.dtype.itemsize,
        filename_pattern="model{suffix}.safetensors",
        max_shard_size=shard_bytes,
    )
    if split.is_sharded:
        index = {"metadata": split.metadata, "weight_map": split.tensor_to_filename}
        files["model.safetensors.index.json"] = _json(index)
    files |= {"generation_config.json": _json(special | _answer_ends(tokenizer)), CONFIG: _json(config)}
    with staged_folder(folder, last=CONFIG) as scratch:
        for file, keys in split.filename_to_tensors.items():
            layout = [(key, dtype, tensors[key].shape) for key in keys]
            write_tensors(scratch / file, layout, _chunks({key: tensors[key] for key in keys}))
        for file, data in files.items():
            write_synced(scratch / file, data)
    return config


def _exact_dtype(checkpoint: Checkpoint) -> torch.dtype:
    """The weights' type if they share one, or else FP32. A gain that has 1 added needs more bits than it had."""
    dtypes = {checkpoint.dtype(name) for name in logical_shapes(checkpoint.model)}
    if len(dtypes) == 1 and not checkpoint.model.apply_layernorm_1p:
        return dtypes.pop()
    return torch.float32


def _special_tokens(tokenizer: Tokenizer | None) -> dict[str, int | None]:
    """Left out, they would take a family's defaults, which belong to another vocabulary."""
    if tokenizer is None:
        return {"bos_token_id": None, "eos_token_id": None}
    return {"bos_token_id": tokenizer.bos, "eos_token_id": tokenizer.eod}


def _answer_ends(tokenizer: Tokenizer | None) -> dict[str, list[int]]:
    """Generation must also stop at the chat template's end token, where that is not the tokenizer's EOS."""
    if tokenizer and own_template(tokenizer):
        with contextlib.suppress(UserError):  # A template that we cannot render is still exported.
            if others := ChatTemplate.of(tokenizer).stop_ids - {tokenizer.eod}:
                return {"eos_token_id": [tokenizer.eod, *others]}
    return {}


def _tensors(checkpoint: Checkpoint, dtype: torch.dtype) -> dict[str, Lazy]:
    """The weights under Hugging Face's names and in its layouts. They will be cast to `dtype` once read."""
    stored = checkpoint.model
    model = dataclasses.replace(stored, apply_layernorm_1p=False)
    if is_gpt2(model):  # That family always has biases.
        model = dataclasses.replace(model, disable_bias_linear=False)
    reader = weight_reader(checkpoint, model)
    present = logical_shapes(stored)
    parts: dict[str, list[Lazy]] = {}  # GPT-2 has Q, K and V under one name, side by side.
    for name, shape in logical_shapes(model).items():
        layer, part, _ = split_name(name)
        tensor = Lazy(shape, dtype, functools.partial(reader, name) if name in present else _zeros)
        if is_gpt2(model) and layer is not None:
            tensor = transposed(tensor)
        elif model.rotary_interleaved and part in ("q", "k", "q_norm", "k_norm"):
            tensor = _paired_by_halves(tensor, model.head_size)
        parts.setdefault(tensor_name(model, name), []).append(tensor)
    return {key: concatenated(tensors, axis=len(tensors[0].shape) - 1) for key, tensors in parts.items()}


def _zeros(box: Box) -> Tensor:
    return torch.zeros(box.size)


def _paired_by_halves(tensor: Lazy, head_size: int) -> Lazy:
    """Within each head, the even rows and then the odd ones: the pairs that Hugging Face's RoPE turns."""

    def reordered(head: Lazy) -> Lazy:
        def read(box: Box) -> Tensor:
            rows = head.read(Box((0, *box.start[1:]), (head_size, *box.size[1:])))
            return torch.cat([rows[0::2], rows[1::2]])[box.slices()[0]]

        return dataclasses.replace(head, read=read)

    rows = tensor.shape[0]
    heads = [stripes(tensor, first=first, rows=head_size, period=rows) for first in range(0, rows, head_size)]
    return concatenated([reordered(head) for head in heads], axis=0)


def _chunks(tensors: dict[str, Lazy]) -> Iterator[Tensor]:
    """The tensors' values in order, each cast to its type. A value that would not be finite there is refused."""
    for key, tensor in tensors.items():
        for box in row_chunks(tensor.shape):
            values = tensor.read(box)
            amax = torch.stack([values.amin(), values.amax()]).abs().max()
            if not amax.isfinite():
                raise UserError(f"{key} holds {float(amax)}. Export a checkpoint from before the run diverged.")
            if not amax.to(tensor.dtype).isfinite():
                raise UserError(
                    f"{key} holds {float(amax):.6g}, which overflows {tensor.dtype}. Use --dtype bf16 or fp32."
                )
            yield new_chunk(box.size, tensor.dtype).copy_(values)


def _json(content: dict[str, Any]) -> bytes:
    return f"{json.dumps(content, indent=2)}\n".encode()
