"""Read a Hugging Face model, from a folder or by its name on the Hub."""

from pathlib import Path
from typing import Any

import torch

from megafp8 import hub
from megafp8.checkpoint.lazy import Lazy, row_chunks, stripes, transposed
from megafp8.checkpoint.reading import parsing, read_json
from megafp8.config import ModelConfig, TokenizerConfig
from megafp8.errors import DamagedCheckpoint, UserError
from megafp8.formats.foreign import ForeignCheckpoint, Settings, Stock, split_name
from megafp8.formats.huggingface.config import from_config, is_gpt2, tensor_name
from megafp8.formats.safetensors_file import read_tensors
from megafp8.formats.torch_file import load_saved
from megafp8.tokenizer.tokenizers import Tokenizer, build_tokenizer

CONFIG = "config.json"
WEIGHTS = ("model.safetensors", "model.safetensors.index.json", "pytorch_model.bin", "pytorch_model.bin.index.json")


class HuggingFaceCheckpoint(ForeignCheckpoint):
    format = "Hugging Face"

    def __init__(self, path: Path) -> None:
        self.path = path
        self.model = read_architecture(str(path))
        # A model saved without its head, as GPT-2 was, has no prefix on its names.
        prefix = "transformer." if is_gpt2(self.model) else "model."
        named = {}
        for key, tensor in _stored(path).items():
            name = key if key.startswith((prefix, "lm_head.")) else prefix + key
            named[name] = tensor
        if self.model.tied and "lm_head.weight" in named:
            head = named.pop("lm_head.weight")
            embedding = named.setdefault(tensor_name(self.model, "embedding.weight"), head)  # Either may be left out.
            self._check_tie(head, embedding)
        self._stock = Stock(path, named)
        self.tensors = self._stock.logical(self.model, self._find)

    def tokenizer(self) -> tuple[TokenizerConfig, Tokenizer] | None:
        if (self.path / "tokenizer.json").exists() or (self.path / "vocab.json").exists():
            config = TokenizerConfig("HuggingFaceTokenizer", str(self.path))
        elif (self.path / "tokenizer.model").exists():
            config = TokenizerConfig("Llama2Tokenizer", str(self.path / "tokenizer.model"))
        else:
            return None
        return config, build_tokenizer(config)

    def _find(self, name: str, shape: tuple[int, ...]) -> Lazy:
        """GPT-2's blocks store their matrices as [in, out], and Q, K and V side by side in one."""
        key = tensor_name(self.model, name)
        layer, part, _ = split_name(name)
        if layer is None or not is_gpt2(self.model):
            return self._stock.take(key, shape)
        if part not in ("q", "k", "v"):
            return transposed(self._stock.take(key, shape[::-1]))
        rows = shape[0]
        fused = transposed(self._stock.take(key, (*shape[1:], 3 * rows)))
        return stripes(fused, first="qkv".index(part) * rows, rows=rows, period=3 * rows)

    def _check_tie(self, head: Lazy, embedding: Lazy) -> None:
        """Releases of transformers disagree on what a tied model with two different matrices means."""
        box = row_chunks(embedding.shape)[0]
        if head.shape != embedding.shape or not torch.equal(head.read(box), embedding.read(box)):
            raise UserError(
                f"{self.path / CONFIG} has tie_word_embeddings, but lm_head.weight differs from the embedding. "
                "Set it to false."
            )


def read_architecture(name: str) -> ModelConfig:
    """The architecture of a model's folder or Hub name, from its `config.json` alone."""
    if hub.is_hub_name(name):
        return _architecture_on_hub(hub.Snapshot.latest(name, [CONFIG]))
    path = Path(name).expanduser() / CONFIG
    return from_config(path, read_json(path))


def download(name: str) -> Path:
    """The folder of a Hub model."""
    return fetch_model(name).require([CONFIG])


def fetch_model(name: str) -> hub.Snapshot:
    """Fetch the configuration, the tokenizer and one set of weights. An unsupported model fetches no weights."""
    snapshot = hub.Snapshot.latest(name, [CONFIG])
    _architecture_on_hub(snapshot)
    others = ["tokenizer_config.json", "special_tokens_map.json"]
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


def _architecture_on_hub(snapshot: hub.Snapshot) -> ModelConfig:
    return from_config(f"{snapshot.model}'s {CONFIG}", read_json(snapshot.require([CONFIG]) / CONFIG))


def _shards(entry: Path) -> list[str]:
    """The files that hold the weights: `entry` itself, or those that it is the index of."""
    if entry.suffix != ".json":
        return [entry.name]
    weight_map = Settings(entry, read_json(entry)).section("weight_map")
    if not weight_map:
        raise DamagedCheckpoint(f"{entry} has no weight_map, and so names no weights.")
    return sorted({str(file) for file in weight_map.values()})


def _stored(folder: Path) -> dict[str, Any]:
    entry = next((folder / name for name in WEIGHTS if (folder / name).exists()), None)
    if entry is None:
        raise DamagedCheckpoint(f"{folder} has no weights: {', '.join(WEIGHTS)} are all missing.")
    tensors: dict[str, Any] = {}
    for path in (folder / name for name in _shards(entry)):
        with parsing(path):
            tensors.update(read_tensors(path) if path.suffix == ".safetensors" else load_saved(path))
    return tensors
