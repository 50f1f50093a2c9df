"""Write any checkpoint as Megatron's `torch_dist`, a bounded chunk at a time."""

import argparse
import dataclasses
import functools
import re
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
from megafp8.formats.exporting import finite, require_exportable, shared_dtype, written_dtype
from megafp8.formats.megatron.args import model_args
from megafp8.formats.megatron.dist import COMMON
from megafp8.formats.megatron.dist_writer import Stacked, write_torch_dist
from megafp8.formats.megatron.export_flags import Flags, command_line, model_flags
from megafp8.formats.megatron.export_run import Form, exported_run
from megafp8.formats.megatron.names import EXPERTS, LAYERS, LONE_NORM, STACKED_EXPERTS, second_names, tensor_map
from megafp8.formats.megatron.progress import RELEASE
from megafp8.formats.megatron.reader import CHECKPOINT_VERSION
from megafp8.formats.megatron.tokenizer import exported_tokenizer
from megafp8.model.runtime import DTYPES
from megafp8.optim.slots import is_expert_bias, weights_by_slot
from megafp8.tokenizer.tokenizers import Tokenizer

# The arguments of a checkpoint that one process saved, without the state of its random generators.
_WRITER = {"tensor_model_parallel_size": 1, "pipeline_model_parallel_size": 1, "no_save_rng": True}
_SAVED_PARSED = "window_size", "no_rope_freq", "window_attn_skip_freq", "moe_layer_freq"  # Text only in flags.
_LAYER, _EXPERT = (re.compile(rf"{re.escape(prefix)}(\d+)\.") for prefix in (LAYERS, EXPERTS))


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
    common = {"args": argparse.Namespace(**args), "checkpoint_version": CHECKPOINT_VERSION} | run.common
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
    tensors = _stacked(checkpoint, masters, checkpoint.shapes(), dtype)
    shapes = {name: shape for name, shape in checkpoint.shapes().items() if not is_expert_bias(name)}
    slots = weights_by_slot(shapes, checkpoint.uses_muon) if form else {}
    kinds = {slot: (f"{slot}/", names) for slot, names in slots.items()}
    if form and form.value:
        kinds[form.value] = masters, list(shapes)
    for kind, (prefix, names) in kinds.items():
        state = _stacked(checkpoint, prefix, names, torch.float32)
        tensors |= {f"optimizer.state.{kind}.{key}": tensor for key, tensor in state.items()}
    return tensors


def _stacked(checkpoint: Checkpoint, prefix: str, names: Iterable[str], dtype: torch.dtype) -> dict[str, Stacked]:
    """These logical tensors with this prefix, under the keys of their stacks."""
    model, shapes, logical = checkpoint.model, checkpoint.shapes(), {}
    for name in names:
        read = functools.partial(checkpoint.read, prefix + name)
        logical[name] = finite(prefix + name, Lazy(shapes[name], written_dtype(name, dtype), read))
    stored = tensor_map(model).stored(logical)
    stored |= {second: stored[key] for key, second in second_names(model).items() if key in stored}
    stacks: dict[str, Stacked] = defaultdict(dict)
    stacks_layers = _stacks_layers(model)
    for key, tensor in stored.items():
        stack, index = _place(key, stacks_layers)
        stacks[stack][index] = tensor
    return stacks


def _stacks_layers(model: ModelConfig) -> bool:
    """Megatron numbers its layers' keys instead where only some have experts."""
    return not model.num_experts or all(model.expert_layers)


def _place(key: str, stacks_layers: bool) -> tuple[str, tuple[int, ...]]:
    """The key without the numbers that are axes, and those numbers."""
    index = []
    if stacks_layers and (layer := _LAYER.match(key)):
        index.append(int(layer[1]))
        key = _LAYER.sub(LAYERS, key)
    if expert := _EXPERT.search(key):
        index.append(int(expert[1]))
        key = _EXPERT.sub(STACKED_EXPERTS, key)
    return key, tuple(index)


def _extra_states(model: ModelConfig) -> list[str]:
    """Megatron wants one for each linear layer, and Transformer Engine for each norm that stands alone."""
    attention = ["linear_qkv", "linear_proj", *(["q_layernorm", "k_layernorm"] if model.qk_layernorm else [])]
    mlps = [f"{EXPERTS}{expert}." for expert in range(model.num_experts or 0)]
    if model.moe_shared_expert_intermediate_size:
        mlps.append("mlp.shared_experts.")
    stacks: dict[str, list[tuple[int, ...]]] = defaultdict(list, {"decoder.final_layernorm.": [(0,)]})
    stacks_layers = _stacks_layers(model)
    for layer, has_experts in enumerate(model.expert_layers):
        modules = [f"self_attention.{module}." for module in attention]
        modules += [f"{mlp}linear_fc{number}." for mlp in (mlps if has_experts else ["mlp."]) for number in (1, 2)]
        if has_experts:
            modules.append(LONE_NORM)
        for module in modules:
            stack, index = _place(f"{LAYERS}{layer}.{module}", stacks_layers)
            stacks[stack].append(index or (0,))
    keys = []
    for stack, indices in stacks.items():
        counts = ".".join(str(number + 1) for number in indices[-1])
        keys += [f"{stack}_extra_state/shard_{'.'.join(map(str, index))}_{counts}" for index in indices]
    return keys
