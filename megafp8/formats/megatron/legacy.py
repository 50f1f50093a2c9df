"""Megatron-LM's legacy files: one `torch.save` for each tensor-, pipeline- and expert-parallel rank."""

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
from megafp8.formats.megatron.expert_args import has_experts
from megafp8.formats.megatron.names import EXPERTS, WEIGHTS, State, canonical, from_shards, is_routed
from megafp8.formats.megatron.reader import MegatronCheckpoint
from megafp8.formats.settings import Settings
from megafp8.formats.torch_file import load_saved
from megafp8.optim.adamw import MOMENTS
from megafp8.optim.slots import is_expert_bias

_FILE = "model_optim_rng.pt"
_LAYER = re.compile(r"(?<=^decoder\.layers\.)\d+")
_EXPERT = re.compile(rf"(?<={re.escape(EXPERTS)})\d+")
_WORDS = re.compile(r"word_embeddings|output_layer")


class _Weight(NamedTuple):
    chunk: State  # The virtual stage that holds it.
    key: str
    shape: tuple[int, ...]


class _Layout(NamedTuple):
    tp: int
    pp: int
    etp: int
    ep: int
    local_experts: int

    @classmethod
    def of(cls, args: Settings) -> "_Layout":
        tp, pp = args.count("tensor_model_parallel_size"), args.count("pipeline_model_parallel_size", default=1)
        if not has_experts(args):
            args.choice("expert_model_parallel_size", 1)
            return cls(tp, pp, etp=tp, ep=1, local_experts=0)
        args.choice("moe_extended_tp", False)
        etp, ep = args.count("expert_tensor_parallel_size", default=tp), args.count("expert_model_parallel_size", 1)
        if tp % etp:
            raise args.unsupported("expert_tensor_parallel_size", "Several ranks wrote to each file. Use torch_dist.")
        return cls(tp, pp, etp, ep, local_experts=args.count("num_experts") // ep if ep > 1 else 0)

    def folder(self, rank: int, stage: int) -> str:
        name = f"mp_rank_{rank % self.tp:02d}"
        if self.pp > 1:
            name += f"_{stage:03d}"
        if self.ep > 1:
            name += f"_{rank // self.etp % self.ep:03d}"
        return name

    def __str__(self) -> str:
        return f"TP {self.tp}, PP {self.pp} and EP {self.ep}" if self.ep > 1 else f"TP {self.tp} and PP {self.pp}"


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
        layout = _Layout.of(args)
        state, read = _whole_state(path, layout, args.switch("swiglu"))
        before_core = "language_model" in common.get("model", common.get("model0"))
        checkpoint = MegatronCheckpoint(path, "Megatron legacy", args, common, state, before_core=before_core)
    if unread := sorted(set(folders) - read):
        checkpoint.notes += (f"it was saved at {layout}, so {', '.join(unread)} was not read",)
    return checkpoint


def _whole_state(path: Path, layout: _Layout, swiglu: bool) -> tuple[State, set[str]]:
    """With the folders that it came from. The ranks of one stage count from 0, both for TP and for the experts."""
    ranks, read = [], set()
    for rank in range(max(layout.tp, layout.etp * layout.ep)):
        stages = []
        for stage in range(layout.pp):
            stages.append(_chunks(path / layout.folder(rank, stage) / _FILE))
            read.add(layout.folder(rank, stage))
        ranks.append(_all_stages(stages))
    state: State = {}
    for kind in ranks[0]:
        if all(kind in rank for rank in ranks):
            tensors = [rank[kind] for rank in ranks]
            state[kind] = _joined(path, tensors[: layout.tp], swiglu, routed=False)
            for ep_rank in range(layout.ep):
                own = _joined(path, tensors[ep_rank * layout.etp :][: layout.etp], swiglu, routed=True)
                first = ep_rank * layout.local_experts
                state[kind] |= {_renumbered(key, _EXPERT, first): tensor for key, tensor in own.items()}
    return state, read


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
        saved = content.get("optimizer") or {}
        weights = [
            _Weight(chunk, key, tensor.shape)
            for chunk in chunks
            for key, tensor in chunk[WEIGHTS].items()
            if not is_expert_bias(key)
        ]
        if isinstance(saved, list):  # Under expert parallelism, the routed experts have a second optimizer.
            for own, routed in zip(saved, (False, True), strict=False):
                _add_optimizer_state([weight for weight in weights if is_routed(weight.key) == routed], own)
        else:
            _add_optimizer_state(weights, saved)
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


def _add_optimizer_state(weights: list[_Weight], saved: Any) -> None:
    """Put each parameter's optimizer state into its chunk, under the parameter's name.

    Torch's optimizers number their parameters, and do not name them. Each of Megatron's groups is one class of them,
    in the model's order: matrices, vectors, or the matrices with or without the vocabulary's. So a group is the class
    whose list of shapes equals its own.
    """
    inner = saved.get("optimizer", saved) if isinstance(saved, dict) else {}
    if not inner.get("state"):
        return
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
                state[kind][_renumbered(key, _LAYER, first)] = tensor
        layers = {match[0] for key in chunk[WEIGHTS] if (match := _LAYER.search(key))}
        first += len(layers)
    return dict(state)


def _renumbered(key: str, number: re.Pattern[str], first: int) -> str:
    return number.sub(lambda match: str(first + int(match[0])), key)


def _joined(path: Path, ranks: list[dict[str, Lazy]], swiglu: bool, routed: bool) -> dict[str, Lazy]:
    """The routed experts' tensors that these ranks share, or the other ones."""
    whole = {}
    for key in dict.fromkeys(key for rank in ranks for key in rank if is_routed(key) == routed):
        shares = [rank[key] for rank in ranks if key in rank]
        if len(shares) < len(ranks) or len({share.shape for share in shares}) > 1:
            raise UserError(f"The ranks' files in {path} disagree on {key}. Check that they are from one checkpoint.")
        whole[key] = from_shards(key, shares, swiglu)
    return whole
