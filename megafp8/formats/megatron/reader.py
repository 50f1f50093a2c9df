"""A Megatron-LM checkpoint, once the reader of its file format has given its tensors as whole ones."""

import dataclasses
import re
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from megafp8.checkpoint.interface import MASTER, MOMENTS, Progress
from megafp8.checkpoint.lazy import Lazy, stripes
from megafp8.config import TokenizerConfig
from megafp8.errors import UserError
from megafp8.formats.foreign import ForeignCheckpoint, Settings, Stock, split_name, stored_name
from megafp8.formats.megatron import args as megatron_args
from megafp8.optim.loss_scale import LossScale
from megafp8.parallel import Box
from megafp8.tokenizer.tokenizers import Tokenizer, build_tokenizer

State = dict[str, dict[str, Lazy]]  # By kind, which is "" for the weights, and then by Megatron's name.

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


def canonical(tensors: dict[str, Lazy]) -> dict[str, Lazy]:
    """Under Megatron-Core's names. A second tensor for one name keeps its own, and will be left over."""
    renamed = {}
    for key, tensor in tensors.items():
        name = key
        for pattern, replacement in _ALIASES:
            name = re.sub(pattern, replacement, name)
        renamed[key if name in tensors or name in renamed else name] = tensor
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
        self.path, self.format, self._args, self._shards = path, format, saved_args(path, common), shards
        # The padding rows were trained and took part in the softmax, so they are vocabulary.
        rows = Stock(path, state.get("", {})).take("embedding.word_embeddings.weight").shape[0]
        self.model = megatron_args.architecture(self._args, rows, before_core)
        self.tensors = self._logical(state[""])
        if path.name == "release" or not isinstance(common.get("iteration"), int):
            return
        self.progress = self._progress(common)
        shapes = {kind: {key: tensor.shape for key, tensor in tensors.items()} for kind, tensors in state.items()}
        whole = [kind for kind in (*MOMENTS, MASTER) if shapes.get(kind) == shapes[""]]
        adam = self._args.values.get("optimizer", "adam") == "adam"
        # The precision-aware optimizer keeps scaled moments, and masters that may be mere remainders.
        plain = adam and not self._args.switch("use_precision_aware_optimizer")
        self.has_moments = plain and set(MOMENTS) <= set(whole)
        self.has_masters = self.has_moments and MASTER in whole
        for kind in whole if self.has_moments else ():
            self.tensors |= {f"{kind}/{name}": tensor for name, tensor in self._logical(state[kind]).items()}
        if common.get("optimizer") and self._args.switch("use_distributed_optimizer"):
            self.why_no_moments = "Megatron's distributed optimizer stores it in flat buckets without names"
        elif common.get("optimizer"):
            self.why_no_moments = "it is not plain Adam's, with a tensor for each weight"

    def tokenizer(self) -> tuple[TokenizerConfig, Tokenizer] | None:
        config = megatron_args.tokenizer_config(self._args, self.path)
        return (config, build_tokenizer(config)) if config else None

    def _logical(self, stored: dict[str, Lazy]) -> dict[str, Lazy]:
        model = self.model
        # The last pipeline stage of a tied model holds a copy of the embedding.
        stock = Stock(self.path, {k: t for k, t in stored.items() if not (model.tied and k == "output_layer.weight")})
        queries, head = model.num_attention_heads // model.kv_heads * model.head_size, model.head_size
        share = model.ffn_size // self._shards
        # Each fused part's first row, its count of rows, and the rows after which that pattern repeats.
        period = queries + 2 * head
        fused = {"q": (0, queries, period), "k": (queries, head, period), "v": (queries + head, head, period)}
        if model.swiglu:
            fused |= {"gate": (0, share, 2 * share), "up": (share, share, 2 * share)}

        def find(name: str, shape: tuple[int, ...]) -> Lazy:
            key, part = stored_name(name, _PARTS, "decoder.layers"), split_name(name)[1]
            if part not in fused:
                return stock.take(key, shape)
            first, run, period = fused[part]
            return stripes(stock.take(key, (shape[0] // run * period, *shape[1:])), first, run, period)

        return stock.logical(model, find)

    def _progress(self, common: dict[str, Any]) -> Progress:
        args, iteration, scheduler = self._args, common["iteration"], common.get("opt_param_scheduler") or {}
        consumed = args.values.get("consumed_train_samples") or iteration * args.count("global_batch_size", 1)
        optimizer = common.get("optimizer")
        steps = next(_numbers(optimizer, ("common_step", "step")), iteration)
        progress = Progress(iteration, consumed, args.values.get("consumed_valid_samples", 0))
        progress.trained_samples, progress.adam_steps = scheduler.get("num_steps", consumed), round(steps)
        if schedule := megatron_args.schedule(args, scheduler):
            progress.extras["schedule"] = dataclasses.asdict(schedule)
        if args.switch("fp16") and (scale := next(_numbers(optimizer, ("scale",)), None)):
            progress.extras["loss_scale"] = dataclasses.asdict(LossScale(scale))
        return progress


def _numbers(nested: Any, keys: tuple[str, ...]) -> Iterator[float]:
    """The numbers under these keys at any depth: each kind of optimizer nests its state in its own way."""
    items = nested.items() if isinstance(nested, dict) else enumerate(nested) if isinstance(nested, list) else ()
    for key, value in items:
        if key in keys and isinstance(value, Lazy):
            yield float(value.read(Box.whole(value.shape)))
        elif key in keys and isinstance(value, int | float):
            yield value
        else:
            yield from _numbers(value, keys)
