"""Megatron-LM's legacy files: one `torch.save` for each tensor- and pipeline-parallel rank."""

import itertools
import re
from collections import defaultdict
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from megafp8.checkpoint.interface import MASTER, MOMENTS
from megafp8.checkpoint.lazy import Lazy, concatenated
from megafp8.checkpoint.reading import parsing
from megafp8.errors import UserError
from megafp8.formats.megatron.reader import MegatronCheckpoint, State, canonical, saved_args
from megafp8.formats.torch_file import load_saved

_FILE = "model_optim_rng.pt"
_LAYER = re.compile(r"(?<=^decoder\.layers\.)\d+")
_WORDS = re.compile(r"word_embeddings|output_layer")
_SPLIT_BY_ROWS = re.compile(r"(linear_qkv|linear_fc1|word_embeddings|output_layer)\.(weight|bias)$")
_SPLIT_BY_COLUMNS = re.compile(r"(linear_proj|linear_fc2)\.weight$")


def open_legacy(path: Path) -> MegatronCheckpoint:
    first = min(path.glob("mp_rank_*")) / _FILE
    with parsing(first):
        common = load_saved(first)
        args = saved_args(path, common)
    args.choice("expert_model_parallel_size", 1)
    tp, pp = args.count("tensor_model_parallel_size"), args.count("pipeline_model_parallel_size", 1)
    ranks = []
    for rank in range(tp):
        folders = [f"mp_rank_{rank:02d}" + f"_{stage:03d}" * (pp > 1) for stage in range(pp)]
        ranks.append(_all_stages([_chunks(path / folder / _FILE) for folder in folders]))
    state = {
        kind: {key: _joined(path, key, [rank[kind].get(key) for rank in ranks]) for key in tensors}
        for kind, tensors in ranks[0].items()
        if all(kind in rank for rank in ranks)
    }
    before_core = "language_model" in common.get("model", common.get("model0"))
    return MegatronCheckpoint(path, "Megatron legacy", common, state, tp, before_core)


def _chunks(path: Path) -> list[State]:
    """A file's weights and optimizer state, for each of its virtual stages."""
    with parsing(path):
        content = load_saved(path)
        numbered = itertools.takewhile(content.__contains__, (f"model{index}" for index in itertools.count()))
        chunks = [{"": canonical(dict(_flattened(content[key])))} for key in list(numbered) or ["model"]]
        _add_optimizer_state(chunks, content.get("optimizer") or {})
    return chunks


def _flattened(nested: dict[str, Any], prefix: str = "") -> Iterator[tuple[str, Lazy]]:
    for key, value in nested.items():
        if "_extra_state" in key or key.endswith("inv_freq"):
            continue
        if isinstance(value, dict):
            yield from _flattened(value, f"{prefix}{key}.")
        elif isinstance(value, Lazy):
            yield prefix + key, value


def _add_optimizer_state(chunks: list[State], saved: Any) -> None:
    """Torch's optimizers number their parameters. Each of Megatron's groups is one class of them, in model order."""
    inner = saved.get("optimizer", saved) if isinstance(saved, dict) else {}
    if not inner.get("state"):
        return
    everything = [(chunk, key, tensor) for chunk in chunks for key, tensor in chunk[""].items()]
    matrices = [item for item in everything if len(item[2].shape) == 2]
    classes = [
        matrices,
        [item for item in everything if len(item[2].shape) == 1],
        [item for item in matrices if _WORDS.search(item[1])],
        [item for item in matrices if not _WORDS.search(item[1])],
    ]
    for group, masters in itertools.zip_longest(inner["param_groups"], saved.get("fp32_from_fp16_params", ())):
        states = [inner["state"].get(index, {}) for index in group["params"]]
        shapes = [getattr(state.get(MOMENTS[1]), "shape", None) for state in states]
        members = next((items for items in classes if [item[2].shape for item in items] == shapes), [])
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
                layer = _LAYER.search(key)
                state[kind][_LAYER.sub(str(first + int(layer[0])), key) if layer else key] = tensor
        first += len({layer[0] for key in chunk[""] if (layer := _LAYER.search(key))})
    return dict(state)


def _joined(path: Path, key: str, shares: list[Lazy | None]) -> Lazy:
    found = [share for share in shares if share]
    if len(found) < len(shares) or len({share.shape for share in found}) > 1:
        raise UserError(f"The ranks' files in {path} disagree on {key}. Check that they are from one checkpoint.")
    if _SPLIT_BY_COLUMNS.search(key):
        return concatenated(found, 1)
    return concatenated(found, 0) if _SPLIT_BY_ROWS.search(key) else found[0]
