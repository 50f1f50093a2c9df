"""Megatron-LM's legacy files: one `torch.save` for each tensor- and pipeline-parallel rank."""

import itertools
import re
from collections import defaultdict
from collections.abc import Iterator
from pathlib import Path
from typing import Any, NamedTuple

from megafp8.checkpoint.interface import MASTER
from megafp8.checkpoint.lazy import Lazy
from megafp8.checkpoint.reading import parsing
from megafp8.errors import UserError
from megafp8.formats.megatron.args import saved_args
from megafp8.formats.megatron.names import WEIGHTS, State, canonical, from_shards
from megafp8.formats.megatron.reader import MegatronCheckpoint
from megafp8.formats.torch_file import load_saved
from megafp8.optim.adamw import MOMENTS

_FILE = "model_optim_rng.pt"
_LAYER = re.compile(r"(?<=^decoder\.layers\.)\d+")
_WORDS = re.compile(r"word_embeddings|output_layer")


class _Weight(NamedTuple):
    chunk: State  # The virtual stage that holds it.
    key: str
    shape: tuple[int, ...]


def open_legacy(path: Path) -> MegatronCheckpoint:
    folders = sorted(folder.name for folder in path.glob("mp_rank_*/"))
    with parsing(path / folders[0] / _FILE):  # It holds the arguments, which may be of any type.
        common = load_saved(path / folders[0] / _FILE)
        args = saved_args(path, common)
        if (version := common.get("checkpoint_version", 0)) < 2:
            raise UserError(
                f"{path} has checkpoint_version {version}, whose Q, K and V are in an older order. "
                "Load and save it once with Megatron-LM."
            )
        args.choice("expert_model_parallel_size", 1)
        tp = args.count("tensor_model_parallel_size")
        pp = args.count("pipeline_model_parallel_size", default=1)
        unread = set(folders)
        ranks = []
        for rank in range(tp):
            stages = []
            for stage in range(pp):
                folder = f"mp_rank_{rank:02d}_{stage:03d}" if pp > 1 else f"mp_rank_{rank:02d}"
                stages.append(_chunks(path / folder / _FILE))
                unread.discard(folder)
            ranks.append(_all_stages(stages))
        state: State = {}
        for kind in ranks[0]:
            if all(kind in rank for rank in ranks):
                keys = dict.fromkeys(key for rank in ranks for key in rank[kind])
                state[kind] = {key: _joined(path, key, [rank[kind].get(key) for rank in ranks]) for key in keys}
        before_core = "language_model" in common.get("model", common.get("model0"))
        checkpoint = MegatronCheckpoint(
            path, "Megatron legacy", args, common, state, shards=tp, before_core=before_core
        )
    if unread:
        checkpoint.notes += (f"it was saved at TP {tp} and PP {pp}, so {', '.join(sorted(unread))} was not read",)
    return checkpoint


def _chunks(path: Path) -> list[State]:
    """A file's weights and optimizer state, for each of its virtual stages."""
    with parsing(path):
        content = load_saved(path)
        keys: list[str] = []
        while (key := f"model{len(keys)}") in content:
            keys.append(key)
        chunks = [
            {WEIGHTS: canonical(dict(_flattened(content[key], prefix="", seen=set())))} for key in keys or ["model"]
        ]
        _add_optimizer_state(chunks, content.get("optimizer") or {})
    return chunks


def _flattened(nested: dict[str, Any], prefix: str, seen: set[int]) -> Iterator[tuple[str, Lazy]]:
    """A pickle can hold one dictionary in many places, which would multiply the names at each level."""
    if nested and id(nested) in seen:
        raise ValueError("a part of its model is in two places")
    seen.add(id(nested))
    for key, value in nested.items():
        if "_extra_state" in key or key.endswith("inv_freq"):
            continue
        if isinstance(value, dict):
            yield from _flattened(value, f"{prefix}{key}.", seen)
        elif isinstance(value, Lazy):
            yield prefix + key, value


def _add_optimizer_state(chunks: list[State], saved: Any) -> None:
    """Put each parameter's optimizer state into its chunk, under the parameter's name.

    Torch's optimizers number their parameters, and do not name them. Each of Megatron's groups is one class of them,
    in the model's order: matrices, vectors, or the matrices with or without the vocabulary's. So a group is the class
    whose list of shapes equals its own.
    """
    inner = saved.get("optimizer", saved) if isinstance(saved, dict) else {}
    if not inner.get("state"):
        return
    weights = [_Weight(chunk, key, tensor.shape) for chunk in chunks for key, tensor in chunk[WEIGHTS].items()]
    matrices = [weight for weight in weights if len(weight.shape) == 2]
    classes = [
        matrices,
        [weight for weight in weights if len(weight.shape) == 1],
        [weight for weight in matrices if _WORDS.search(weight.key)],
        [weight for weight in matrices if not _WORDS.search(weight.key)],
    ]
    for group, masters in itertools.zip_longest(inner["param_groups"], saved.get("fp32_from_fp16_params", ())):
        states = [inner["state"].get(index, {}) for index in group["params"]]
        shapes = [getattr(state.get(MOMENTS[1]), "shape", None) for state in states]
        members = next((items for items in classes if [item.shape for item in items] == shapes), [])
        for index, (chunk, key, _) in enumerate(members):
            for kind in MOMENTS:
                chunk.setdefault(kind, {})[key] = states[index][kind]
            if masters and len(masters) == len(members):
                chunk.setdefault(MASTER, {})[key] = masters[index]


def _all_stages(stages: list[list[State]]) -> State:
    """Number the layers through: each chunk counts from 0, and chunk 0 of every stage comes before any chunk 1."""
    state: State = defaultdict(dict)
    first = 0
    for chunk in itertools.chain.from_iterable(zip(*stages, strict=True)):
        for kind, tensors in chunk.items():
            for key, tensor in tensors.items():
                state[kind][_renumbered(key, first)] = tensor
        layers = {match[0] for key in chunk[WEIGHTS] if (match := _LAYER.search(key))}
        first += len(layers)
    return dict(state)


def _renumbered(key: str, first_layer: int) -> str:
    return _LAYER.sub(lambda match: str(first_layer + int(match[0])), key)


def _joined(path: Path, key: str, shares: list[Lazy | None]) -> Lazy:
    found = [share for share in shares if share]
    if len(found) < len(shares) or len({share.shape for share in found}) > 1:
        raise UserError(f"The ranks' files in {path} disagree on {key}. Check that they are from one checkpoint.")
    return from_shards(key, found)
