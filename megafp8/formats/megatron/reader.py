"""A Megatron-LM checkpoint, once the reader of its file format has given its tensors as whole ones."""

import dataclasses
import re
from collections.abc import Iterator
from pathlib import Path
from typing import Any, NamedTuple

from megafp8.checkpoint.interface import MASTER, Progress
from megafp8.checkpoint.lazy import Lazy, stripes
from megafp8.config import TokenizerConfig
from megafp8.errors import UserError
from megafp8.formats.foreign import ForeignCheckpoint, Stock, largest_difference, split_name, stored_name
from megafp8.formats.megatron import args as megatron_args
from megafp8.formats.settings import Settings
from megafp8.optim.adamw import MOMENTS
from megafp8.optim.loss_scale import LossScale
from megafp8.parallel import Box
from megafp8.tokenizer.tokenizers import Tokenizer, build_tokenizer

State = dict[str, dict[str, Lazy]]  # By kind, such as the weights or a moment, and then by Megatron's name.
WEIGHTS = ""  # The kind of the model's own tensors.

_PARTS = {
    "embedding": "embedding.word_embeddings",
    "positions": "embedding.position_embeddings",
    "attention_norm": "input_layernorm",
    **dict.fromkeys("qkv", "self_attention.linear_qkv"),
    "q_norm": "self_attention.q_layernorm",
    "k_norm": "self_attention.k_layernorm",
    "attention_out": "self_attention.linear_proj",
    "mlp_norm": "pre_mlp_layernorm",
    **dict.fromkeys(("gate", "up"), "mlp.linear_fc1"),
    "down": "mlp.linear_fc2",
    "final_norm": "decoder.final_layernorm",
    "output": "output_layer",
}
# The names that Transformer Engine's layers and the older model code give the same tensors.
_ALIASES = [
    (r"^language_model\.", ""),
    (r"^(encoder|transformer)\.", "decoder."),
    (r"^word_embeddings_for_head\.", "output_layer."),
    (r"\.attention\.", ".self_attention."),
    (r"\.query_key_value\.", ".linear_qkv."),
    (r"\.dense\.", ".linear_proj."),
    (r"\.dense_h_to_4h\.", ".linear_fc1."),
    (r"\.dense_4h_to_h\.", ".linear_fc2."),
    (r"\.(self_attention\.linear_qkv\.layer_norm_|input_norm\.)", ".input_layernorm."),
    (r"\.(mlp\.linear_fc1\.layer_norm_|post_attention_(layer)?norm\.)", ".pre_mlp_layernorm."),
    (r"\.final_norm\.", ".final_layernorm."),
]


class _Stripes(NamedTuple):
    """Where one part lies among the rows of a fused tensor."""

    first: int
    rows: int
    period: int  # The rows after which the pattern repeats.


def canonical(tensors: dict[str, Lazy]) -> dict[str, Lazy]:
    """Under Megatron-Core's names. A second tensor for one name keeps its own, and will be left over."""
    renamed = {}
    for key, tensor in tensors.items():
        name = key
        for pattern, replacement in _ALIASES:
            name = re.sub(pattern, replacement, name)
        if name in tensors or name in renamed:
            name = key
        renamed[name] = tensor
    return renamed


def saved_args(path: Path, common: dict[str, Any]) -> Settings:
    if not hasattr(common.get("args"), "hidden_size"):
        raise UserError(
            f"{path} was saved without Megatron's arguments, which say what its tensors mean. "
            "Export it to Hugging Face with the program that wrote it, and load that."
        )
    if common.get("checkpoint_version", 0) < 2:
        raise UserError(
            f"{path} has checkpoint_version {common.get('checkpoint_version', 0)}, whose Q, K and V are in an older "
            "order. Load and save it once with Megatron-LM."
        )
    return Settings(path, vars(common["args"]))


class MegatronCheckpoint(ForeignCheckpoint):
    def __init__(
        self, path: Path, format: str, common: dict[str, Any], state: State, shards: int = 1, before_core: bool = False
    ) -> None:
        """`common` is all that is not a model's tensor. SwiGLU's matrix is `shards` times gate rows, then up rows."""
        self.path = path
        self.format = format
        self._args = saved_args(path, common)
        self._shards = shards
        # The padding rows were trained and took part in the softmax, so they are vocabulary.
        rows = Stock(path, state.get(WEIGHTS, {})).take("embedding.word_embeddings.weight").shape[0]
        self.model = megatron_args.architecture(self._args, rows, before_core)
        self.dropouts = megatron_args.dropouts(self._args)
        self.tensors = self._logical(state[WEIGHTS])
        # The copies of a tied embedding on the first and last stages can drift apart, so this is no reason to refuse.
        copy = state[WEIGHTS].get("output_layer.weight") if self.model.tied else None
        if copy and (difference := largest_difference(copy, self.tensors["embedding.weight"])):
            self.notes = (f"output_layer.weight is not used, though up to {difference:.3g} from the tied embedding",)
        if path.name == "release" or not isinstance(common.get("iteration"), int):
            return
        self.progress = self._progress(common)
        shapes = {kind: {key: tensor.shape for key, tensor in tensors.items()} for kind, tensors in state.items()}
        whole = [kind for kind in (*MOMENTS, MASTER) if shapes.get(kind) == shapes[""]]
        adam = self._args.values.get("optimizer", "adam") == "adam"
        # The precision-aware optimizer keeps scaled moments, and masters that may be mere remainders.
        plain = adam and not self._args.switch("use_precision_aware_optimizer")
        self.has_state = plain and set(MOMENTS) <= set(whole)
        self.has_masters = self.has_state and MASTER in whole
        for kind in whole if self.has_state else ():
            self.tensors |= {f"{kind}/{name}": tensor for name, tensor in self._logical(state[kind]).items()}
        if common.get("optimizer") and self._args.switch("use_distributed_optimizer"):
            self.why_no_state = "Megatron's distributed optimizer stores it in flat buckets without names"
        elif common.get("optimizer"):
            self.why_no_state = "it is not plain Adam's, with a tensor for each weight"

    def tokenizer(self) -> tuple[TokenizerConfig, Tokenizer] | None:
        config = megatron_args.tokenizer_config(self._args, self.path)
        return (config, build_tokenizer(config)) if config else None

    def _logical(self, stored: dict[str, Lazy]) -> dict[str, Lazy]:
        if self.model.tied:  # Its last pipeline stage holds a copy of the embedding.
            stored = {key: tensor for key, tensor in stored.items() if key != "output_layer.weight"}
        stock = Stock(self.path, stored)
        fused = self._fused_parts()

        def find(name: str, shape: tuple[int, ...]) -> Lazy:
            key = stored_name(name, _PARTS, "decoder.layers")
            place = fused.get(split_name(name).part)
            if place is None:
                return stock.take(key, shape)
            whole = stock.take(key, (shape[0] // place.rows * place.period, *shape[1:]))
            return stripes(whole, first=place.first, rows=place.rows, period=place.period)

        return stock.logical(self.model, find)

    def _fused_parts(self) -> dict[str, _Stripes]:
        """For each query group, `linear_qkv` has its queries, its key and its value. SwiGLU's parts alternate too."""
        model = self.model
        head = model.head_size
        queries = model.num_attention_heads // model.kv_heads * head
        group = queries + 2 * head
        parts = {
            "q": _Stripes(first=0, rows=queries, period=group),
            "k": _Stripes(first=queries, rows=head, period=group),
            "v": _Stripes(first=queries + head, rows=head, period=group),
        }
        if model.swiglu:
            share = model.ffn_size // self._shards
            parts["gate"] = _Stripes(first=0, rows=share, period=2 * share)
            parts["up"] = _Stripes(first=share, rows=share, period=2 * share)
        return parts

    def _progress(self, common: dict[str, Any]) -> Progress:
        args = self._args
        iteration = common["iteration"]
        scheduler = common.get("opt_param_scheduler") or {}
        optimizer = common.get("optimizer")
        consumed = args.values.get("consumed_train_samples") or iteration * args.count("global_batch_size", default=1)
        progress = Progress(
            iteration=iteration,
            consumed_samples=consumed,
            consumed_valid=args.values.get("consumed_valid_samples", 0),
            trained_samples=scheduler.get("num_steps", consumed),
            adam_steps=round(next(_numbers(optimizer, ("common_step", "step"), seen=set()), iteration)),
        )
        counts = progress.iteration, progress.consumed_samples, progress.consumed_valid, progress.trained_samples
        if not all(isinstance(count, int) and count >= 0 for count in counts):
            raise ValueError("its counts of steps and samples are not all whole numbers")
        if schedule := megatron_args.schedule(args, scheduler):
            progress.extras["schedule"] = dataclasses.asdict(schedule)
        if args.switch("fp16") and (scale := next(_numbers(optimizer, ("scale",), seen=set()), None)):
            progress.extras["loss_scale"] = dataclasses.asdict(LossScale(scale))
        return progress


def _numbers(nested: Any, keys: tuple[str, ...], seen: set[int]) -> Iterator[float]:
    """The numbers under these keys at any depth: each kind of optimizer nests its state in its own way.

    A pickle can hold one container in many places, or inside itself, so each is entered once.
    """
    if not isinstance(nested, list | dict) or id(nested) in seen:
        return
    seen.add(id(nested))
    for key, value in nested.items() if isinstance(nested, dict) else enumerate(nested):
        if key in keys and isinstance(value, Lazy):
            yield float(value.read(Box.whole(value.shape)))
        elif key in keys and isinstance(value, int | float):
            yield value
        else:
            yield from _numbers(value, keys, seen)
