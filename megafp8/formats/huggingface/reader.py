"""Read a Hugging Face model, from a folder or by its name on the Hub."""

import functools
import os
from pathlib import Path
from typing import Any

from megafp8 import hub
from megafp8.checkpoint.reading import parsing
from megafp8.config import TokenizerConfig
from megafp8.errors import DamagedCheckpoint, UserError
from megafp8.formats.foreign import ForeignCheckpoint, Stock, largest_difference
from megafp8.formats.huggingface.config import Description, from_config
from megafp8.formats.huggingface.fp8 import decoded
from megafp8.formats.huggingface.names import HEAD, is_gpt2, tensor_map
from megafp8.formats.safetensors_file import read_tensors
from megafp8.formats.settings import Settings, read_values
from megafp8.formats.torch_file import load_saved
from megafp8.tokenizer.carried import NAMED_TEMPLATE_FILES
from megafp8.tokenizer.huggingface import vocabulary_in
from megafp8.tokenizer.tokenizers import Tokenizer, build_tokenizer

CONFIG = "config.json"
WEIGHTS = ("model.safetensors", "model.safetensors.index.json", "pytorch_model.bin", "pytorch_model.bin.index.json")
WEIGHT_FILES = (*WEIGHTS, "model-*.safetensors", "pytorch_model-*.bin")  # With the shards that an index names.


class HuggingFaceCheckpoint(ForeignCheckpoint):
    format = "Hugging Face"

    def __init__(self, path: Path) -> None:
        self.path = path
        values = read_values(path / CONFIG)
        self.model, self.dropouts, blocks, notes, trailing = from_config(path / CONFIG, values)
        entry = _entry(path)
        # With this key, transformers reads the file that it names.
        Settings(path / CONFIG, values).choice("transformers_weights", entry.name)
        self.notes = (*_unread(entry), *notes)
        tensors = _stored(entry)
        self._skip_layers(tensors, range(self.model.num_layers, self.model.num_layers + trailing))
        if blocks:
            tensors = decoded(path, tensors, blocks)
            self.notes += ("its FP8 weights are read times their scales, and its activations are not rounded",)
        table = tensor_map(self.model)
        tensors = _with_prefix(tensors, "transformer." if is_gpt2(self.model) else "model.")
        if self.model.tied:
            self._tie(tensors, table.key("embedding.weight"), table.key("output.weight"))
        stock = Stock(path, tensors)
        self.tensors = stock.logical(self.model, functools.partial(table.find, take=stock.take))

    def tokenizer(self) -> tuple[TokenizerConfig, Tokenizer] | None:
        if vocabulary_in(self.path) is None:
            return None
        config = TokenizerConfig("HuggingFaceTokenizer", str(self.path))
        return config, build_tokenizer(config)

    def _skip_layers(self, tensors: dict[str, Any], layers: range) -> None:
        prefixes = tuple(f"{model}layers.{layer}." for layer in layers for model in ("model.", ""))
        skipped = [key for key in tensors if key.startswith(prefixes)]
        for key in skipped:
            del tensors[key]
        if skipped:
            self.notes += (
                f"its {len(skipped):,} tensors from layer {layers[0]} on, which predict further tokens, are neither "
                "read nor exported",
            )

    def _tie(self, tensors: dict[str, Any], embedding_key: str, head_key: str) -> None:
        """Leave only the embedding. Either of the two may be stored, or both."""
        if head_key not in tensors:
            return
        stock = Stock(self.path, tensors)
        head = stock.take(head_key)
        # Releases of transformers disagree on what a tied model with two different matrices means.
        if embedding_key in tensors and largest_difference(head, stock.take(embedding_key)):
            raise UserError(
                f"{self.path / CONFIG} has tie_word_embeddings, but {head_key} differs from the embedding. "
                "Set it to false."
            )
        tensors.setdefault(embedding_key, tensors.pop(head_key))


def read_description(name: str) -> Description:
    """Of a model's folder or Hub name, from its `config.json` alone."""
    if hub.is_hub_name(name):
        return _description_on_hub(hub.Snapshot.latest(name, [CONFIG]))
    path = Path(os.path.expanduser(name)) / CONFIG
    return from_config(path, read_values(path))


def fetch_model(name: str) -> hub.Snapshot:
    """Fetch the configuration, the tokenizer and one set of weights. An unsupported model fetches no weights."""
    snapshot = hub.Snapshot.latest(name, [CONFIG, NAMED_TEMPLATE_FILES])
    _description_on_hub(snapshot)
    others = ["tokenizer_config.json", "special_tokens_map.json", "added_tokens.json"]
    if not snapshot.find("tokenizer.json"):
        others += ["vocab.json", "merges.txt", "tokenizer.model"]
    for file in others:
        snapshot.find(file)
    # Many models hold the same weights in several formats.
    entry = next(filter(None, map(snapshot.find, WEIGHTS)), None)
    if entry is None:
        raise UserError(f"The Hugging Face Hub gave no weights for {name}. Check the name and the network.")
    snapshot.require(_shards(entry))
    return snapshot


def _description_on_hub(snapshot: hub.Snapshot) -> Description:
    return from_config(f"{snapshot.model}'s {CONFIG}", read_values(snapshot.require([CONFIG]) / CONFIG))


def _shards(entry: Path) -> list[str]:
    """The files that hold the weights: `entry` itself, or those that it is the index of."""
    if entry.suffix != ".json":
        return [entry.name]
    weight_map = Settings(entry, read_values(entry)).section("weight_map")
    if not weight_map:
        raise DamagedCheckpoint(f"{entry} has no weight_map, and so names no weights.")
    return sorted({str(file) for file in weight_map.values()})


def _entry(folder: Path) -> Path:
    """The file of the weights, or their index. A link to nowhere counts, so that it is named and not passed over."""
    entry = next((folder / name for name in WEIGHTS if os.path.lexists(folder / name)), None)
    if entry is None:
        raise DamagedCheckpoint(f"{folder} has no weights: {', '.join(WEIGHTS)} are all missing.")
    return entry


def _unread(entry: Path) -> list[str]:
    """Notes on what else may make the folder's model. The same weights in another format need none."""
    notes = []
    if entry.with_name(index := f"{entry.name}.index.json").exists():
        notes.append(f"{index} and its shards are not read, since {entry.name} comes first")
    if entry.with_name("adapter_config.json").exists():
        notes.append("the adapter of adapter_config.json is not read; merge it into the weights to keep it")
    return notes


def _stored(entry: Path) -> dict[str, Any]:
    tensors: dict[str, Any] = {}
    owners: dict[str, str] = {}
    for name in _shards(entry):
        path = entry.parent / name
        with parsing(path):
            shard = read_tensors(path) if path.suffix == ".safetensors" else load_saved(path)
            for key, tensor in shard.items():
                if not isinstance(key, str):
                    raise ValueError("its tensors have no names")
                if key in tensors and largest_difference(tensors[key], tensor):
                    raise UserError(
                        f"{path} and {owners[key]} hold different values for {key}. Check that the files are one set."
                    )
                tensors[key] = tensor
                owners[key] = name
    return tensors


def _with_prefix(stored: dict[str, Any], prefix: str) -> dict[str, Any]:
    """A model saved without its head, as GPT-2 was, has no prefix on its names."""
    named = {}
    for key, tensor in stored.items():
        # Where both spellings are there, the bare one keeps its name, and will be left over.
        is_complete = key.startswith((prefix, f"{HEAD}.")) or prefix + key in stored
        named[key if is_complete else prefix + key] = tensor
    return named
