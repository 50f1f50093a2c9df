"""Read Meta's `consolidated.NN.pth` files, and LLaMA2-Accessory's variant of them."""

import re
from pathlib import Path
from typing import Any

from megafp8.checkpoint.interface import Dropouts
from megafp8.checkpoint.lazy import Lazy, concatenated
from megafp8.checkpoint.reading import parsing
from megafp8.config import ModelConfig, TokenizerConfig
from megafp8.errors import UserError
from megafp8.formats.foreign import ForeignCheckpoint, Stock, largest_difference
from megafp8.formats.settings import Settings, read_values
from megafp8.formats.tensor_map import Stored, TensorMap, split_name
from megafp8.formats.torch_file import load_saved
from megafp8.tokenizer.tokenizers import Tokenizer, meta_tokenizer

_TENSORS = TensorMap(
    [
        Stored("tok_embeddings.{kind}", "embedding"),
        Stored("layers.{layer}.attention_norm.{kind}", "attention_norm"),
        Stored("layers.{layer}.attention.wq.{kind}", "q"),
        Stored("layers.{layer}.attention.wk.{kind}", "k"),
        Stored("layers.{layer}.attention.wv.{kind}", "v"),
        Stored("layers.{layer}.attention.wo.{kind}", "attention_out"),
        Stored("layers.{layer}.ffn_norm.{kind}", "mlp_norm"),
        Stored("layers.{layer}.feed_forward.w1.{kind}", "gate"),
        Stored("layers.{layer}.feed_forward.w3.{kind}", "up"),
        Stored("layers.{layer}.feed_forward.w2.{kind}", "down"),
        Stored("norm.{kind}", "final_norm"),
        Stored("output.{kind}", "output"),
    ]
)
_KNOWN = {
    *("dim", "n_layers", "n_heads", "n_kv_heads", "vocab_size", "norm_eps", "max_seq_len"),
    *("rope_theta", "use_scaled_rope", "rope_scaling_factor", "rope_high_freq_factor", "rope_scaling"),
}
_IDLE = ("multiple_of", "ffn_dim_multiplier", "max_batch_size")  # The MLP's width is taken from its tensors.
_TEXT_ONLY = {"vision_chunk_size": -1, "vision_max_num_chunks": 4, "vision_num_cross_attention_layers": -1}
_SMALL_LLAMA_3_2 = ((2048, 16), (3072, 28))  # Width and depth. These two slow RoPE by 32, and no file says so.


class MetaCheckpoint(ForeignCheckpoint):
    """Each file is one tensor-parallel rank's share."""

    format = "Meta"
    dropouts = Dropouts(hidden_dropout=0.0, attention_dropout=0.0)  # Meta's code has none.

    def __init__(self, path: Path) -> None:
        self.path = path
        accessory = sorted(path.glob("consolidated.*-of-*.model.pth"))
        described = path / "params.json"
        ending = ".pth"  # What follows the rank's number in a file's name.
        if accessory:
            self.format = "LLaMA2-Accessory"
            ending = re.sub(r"^consolidated\.\d+", "", accessory[0].name)
            if not described.exists():
                described = path / "config.json"
        elif any(path.glob("consolidated.*.model-diff.pth")):
            raise UserError(f"{path} holds only differences from another model. Add them to that model first.")
        settings = Settings(described, read_values(described))
        for key, value in settings.values.items():  # One that is 0 or false is more likely idle, and gets a note.
            if value and key not in (*_KNOWN, *_IDLE) and value != _TEXT_ONLY.get(key):
                raise settings.unsupported(key)
        # The first file's share of the queries says how many files there must be, so that a missing one is named.
        first = self._load(0, ending)
        ranks = settings.count("dim") // first.take(_TENSORS.key("layers.0.q.weight")).shape[0]
        self._ranks = [first, *(self._load(rank, ending) for rank in range(1, ranks))]
        self.model = self._architecture(settings)
        if self.model.use_rope_scaling and "rope_scaling_factor" not in settings.values:
            factor = self.model.rope_scaling_factor
            self.notes = (
                f"{described.name} gives no --rope-scaling-factor; Meta's models of this size use {factor:g}",
            )
        settings.pass_over(*_IDLE)
        if settings.values.get("vocab_size") in (-1, self.model.vocabulary):  # The first leaves it to the tokenizer.
            settings.pass_over("vocab_size")
        self.notes += tuple(settings.notes_on_unread(_TEXT_ONLY))
        self.tensors = first.logical(self.model, self._find)
        self.notes += tuple(self._notes_on_copies())
        for rank in self._ranks:
            rank.require_all_taken()
        read = {_file_name(rank, ending) for rank in range(len(self._ranks))}
        if unread := sorted(file.name for file in path.glob("consolidated.*.pth") if file.name not in read):
            self.notes += (f"the model is whole without {', '.join(unread)}, which was not read",)

    def tokenizer(self) -> tuple[TokenizerConfig, Tokenizer] | None:
        for path in (self.path / "tokenizer.model", self.path.parent / "tokenizer.model"):
            with parsing(path):
                is_there = path.is_file()
            if is_there:
                return meta_tokenizer(path, first_release=not self.model.use_rope_scaling)
        return None

    def _load(self, rank: int, ending: str) -> Stock:
        path = self.path / _file_name(rank, ending)
        with parsing(path):
            content: dict[str, Any] = load_saved(path)
            return Stock(path, {key.removeprefix("llma."): t for key, t in content.get("model", content).items()})

    def _architecture(self, settings: Settings) -> ModelConfig:
        hidden = settings.count("dim")
        layers = settings.layers("n_layers")
        heads = settings.count("n_heads")
        kv_heads = settings.count("n_kv_heads", default=heads)
        scaled = settings.switch("use_scaled_rope")
        theta = settings.number("rope_theta", default=10000)
        stretch = 1 / settings.number("rope_scaling", default=1)
        high_freq_factor = settings.number("rope_high_freq_factor", default=4)
        if high_freq_factor < 1:
            raise settings.unsupported("rope_high_freq_factor", "It must be at least 1.")
        first = self._ranks[0]
        count = len(self._ranks)
        rows, columns = first.take(_TENSORS.key("embedding.weight")).shape
        usual_factor = 32 if scaled and (hidden, layers) in _SMALL_LLAMA_3_2 else 8
        if scaled:
            usual_length = 131072  # Llama 3.1 and later.
        elif theta == 500000:
            usual_length = 8192  # Llama 3.
        else:
            usual_length = 4096
        return ModelConfig(
            num_layers=layers,
            hidden_size=hidden,
            num_attention_heads=heads,
            group_query_attention=kv_heads != heads,
            num_query_groups=kv_heads if kv_heads != heads else 1,
            ffn_hidden_size=first.take(_TENSORS.key("layers.0.gate.weight")).shape[0] * count,
            normalization="RMSNorm",
            norm_epsilon=settings.number("norm_eps", default=1e-5),
            swiglu=True,
            disable_bias_linear=True,
            untie_embeddings_and_output_weights=_TENSORS.key("output.weight") in first,
            position_embedding_type="rope",
            max_position_embeddings=settings.count("max_seq_len", default=usual_length),
            rotary_base=theta,
            rotary_interleaved=True,
            rotary_seq_len_interpolation_factor=None if stretch == 1 else stretch,
            use_rope_scaling=scaled,
            rope_scaling_factor=settings.number("rope_scaling_factor", default=usual_factor),
            rope_scaling_high_freq_factor=high_freq_factor,
            vocabulary=rows * count if columns == hidden else rows,
        )

    def _notes_on_copies(self) -> list[str]:
        """Each file has all of the norms' gains."""
        gains = {_TENSORS.key(name): tensor for name, tensor in self.tensors.items() if len(tensor.shape) == 1}
        differences = [
            (largest_difference(gain, rank.take(key, gain.shape)), key)
            for key, gain in gains.items()
            for rank in self._ranks[1:]
            if key in rank
        ]
        largest, key = max(differences, default=(0, ""))
        if not largest:
            return []
        return [f"the files' copies of {key} differ by up to {largest:.3g}; the first file's is used"]

    def _find(self, name: str, shape: tuple[int, ...]) -> Lazy:
        key = _TENSORS.key(name)
        if len(shape) == 1:
            return self._ranks[0].take(key, shape)
        rows, columns = shape
        part = split_name(name).part
        by_columns = part in ("attention_out", "down")
        if part == "embedding":  # Llama 1 and 2 split it by columns, and Llama 3 by rows.
            by_columns = self._ranks[0].take(key).shape[1] < columns
        count = len(self._ranks)
        if by_columns:
            return concatenated([rank.take(key, (rows, columns // count)) for rank in self._ranks], axis=1)
        return concatenated([rank.take(key, (rows // count, columns)) for rank in self._ranks], axis=0)


def _file_name(rank: int, ending: str) -> str:
    return f"consolidated.{rank:02d}{ending}"
