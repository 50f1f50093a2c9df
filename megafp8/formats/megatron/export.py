"""Write any checkpoint as Megatron's `torch_dist`, a bounded chunk at a time."""

import argparse
import dataclasses
import functools
from collections import defaultdict
from collections.abc import Iterable
from pathlib import Path
from typing import NamedTuple

import torch

from megafp8.checkpoint.folder import TRACKER, step_folder
from megafp8.checkpoint.interface import MASTER, Checkpoint
from megafp8.checkpoint.lazy import Lazy
from megafp8.checkpoint.manifest import TOKENIZER
from megafp8.checkpoint.new_folder import staged_folder
from megafp8.config import ModelConfig, TokenizerConfig
from megafp8.files import open_synced, sync_folder, write_synced
from megafp8.formats.exporting import finite, require_exportable, shared_dtype
from megafp8.formats.megatron.args import model_args
from megafp8.formats.megatron.dist import COMMON
from megafp8.formats.megatron.dist_writer import Stacked, write_torch_dist
from megafp8.formats.megatron.export_flags import Flags, command_line, model_flags
from megafp8.formats.megatron.export_run import Form, exported_run
from megafp8.formats.megatron.names import LAYERS, tensor_map
from megafp8.formats.megatron.progress import RELEASE
from megafp8.formats.megatron.tokenizer import exported_tokenizer
from megafp8.model.runtime import DTYPES
from megafp8.optim.slots import weights_by_slot
from megafp8.tokenizer.tokenizers import Tokenizer

# The arguments of a checkpoint that one process saved, without the state of its random generators.
_WRITER = {"tensor_model_parallel_size": 1, "pipeline_model_parallel_size": 1, "no_save_rng": True}
_SAVED_PARSED = "window_size", "no_rope_freq", "window_attn_skip_freq"  # Text only on a command line.


class Exported(NamedTuple):
    contents: str  # In words.
    flags: str  # For Megatron.
    notes: list[str]


def export(
    checkpoint: Checkpoint,
    tokenizer: tuple[TokenizerConfig, Tokenizer] | None,
    folder: Path,
    dtype: str | None,
    file_bytes: int,
    given: Flags,
) -> Exported:
    """Fill a new or empty folder. The `given` flags of a run replace those that the checkpoint records."""
    require_exportable(checkpoint, tokenizer[1] if tokenizer else None, "Megatron")
    model, progress, run = checkpoint.model, checkpoint.progress, exported_run(checkpoint, given)
    step = step_folder(folder, progress.iteration).name if progress else RELEASE
    tokenizer_flags, files = exported_tokenizer(*tokenizer, folder.absolute() / step) if tokenizer else ({}, {})
    dropouts = dataclasses.asdict(checkpoint.dropouts) if checkpoint.dropouts else {}
    flags = model_flags(model) | dropouts | tokenizer_flags | run.flags
    parsed = {name: value for name, value in model_args(model).items() if name in _SAVED_PARSED}
    args = model_args(model) | flags | parsed | run.args | _WRITER
    if not (flags.get("bf16") or flags.get("fp16")):  # Megatron would refuse it.
        flags.pop("fp32_residual_connection", None)
    common = {"args": argparse.Namespace(**args), "checkpoint_version": 3.0} | run.common
    tensors = _tensors(checkpoint, DTYPES[dtype] if dtype else shared_dtype(checkpoint), run.form)
    objects = {"common_state/shard_0_1": [common]} | {key: [None] for key in _extra_states(model)}
    with staged_folder(folder, last=TRACKER) as scratch:
        (scratch / step).mkdir()
        write_torch_dist(scratch / step, tensors, objects, file_bytes)
        with open_synced(scratch / step / COMMON) as file:  # Where earlier releases look for it.
            torch.save(common, file)
        for name, data in files.items():
            (scratch / step / TOKENIZER).mkdir(exist_ok=True)
            write_synced(scratch / step / TOKENIZER / name, data)
        sync_folder(scratch / step)
        write_synced(scratch / TRACKER, (str(progress.iteration) if progress else RELEASE).encode())
    return Exported(run.contents, command_line(flags | {"load": folder.absolute()}), run.notes)


def _tensors(checkpoint: Checkpoint, dtype: torch.dtype, form: Form | None) -> dict[str, Stacked]:
    """Beside the optimizer's state, the weights are its masters once rounded, as they are after any step."""
    masters = f"{MASTER}/" if form and checkpoint.has_masters else ""
    shapes = checkpoint.shapes()
    tensors = _stacked(checkpoint, masters, shapes, dtype)
    slots = weights_by_slot(shapes, checkpoint.uses_muon) if form else {}
    kinds = {slot: (f"{slot}/", names) for slot, names in slots.items()}
    if form and form.value:
        kinds[form.value] = masters, list(shapes)
    for kind, (prefix, names) in kinds.items():
        state = _stacked(checkpoint, prefix, names, torch.float32)
        tensors |= {f"optimizer.state.{kind}.{key}": tensor for key, tensor in state.items()}
    return tensors


def _stacked(checkpoint: Checkpoint, prefix: str, names: Iterable[str], dtype: torch.dtype) -> dict[str, Stacked]:
    """These logical tensors with this prefix, under keys without the layers' numbers."""
    shapes = checkpoint.shapes()
    logical = {
        name: finite(prefix + name, Lazy(shapes[name], dtype, functools.partial(checkpoint.read, prefix + name)))
        for name in names
    }
    single: dict[str, Stacked] = {}
    layers = defaultdict(list)
    for key, tensor in tensor_map(checkpoint.model).stored(logical).items():
        if key.startswith(LAYERS):
            layers[LAYERS + key.removeprefix(LAYERS).partition(".")[2]].append(tensor)
        else:
            single[key] = tensor
    return {**single, **layers}


def _extra_states(model: ModelConfig) -> list[str]:
    """Megatron wants one for each linear layer, and Transformer Engine for each norm that stands alone."""
    modules = ["self_attention.linear_qkv", "self_attention.linear_proj", "mlp.linear_fc1", "mlp.linear_fc2"]
    if model.qk_layernorm:
        modules += ["self_attention.q_layernorm", "self_attention.k_layernorm"]
    count = model.num_layers
    keys = [f"{LAYERS}{module}._extra_state/shard_{layer}_{count}" for module in modules for layer in range(count)]
    return [*keys, "decoder.final_layernorm._extra_state/shard_0_1"]
