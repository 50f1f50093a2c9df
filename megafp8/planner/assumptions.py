"""Complete a training command line for planning, without its data, and say what had to be assumed."""

import contextlib
import math
import re
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from megafp8.checkpoint.architecture import reconciled
from megafp8.config import Config
from megafp8.config.layers import layered
from megafp8.config.model import ROTARY_TYPES
from megafp8.errors import UserError
from megafp8.formats.detect import locate, open_folder
from megafp8.planner.named_model import model_values
from megafp8.tokenizer.tokenizers import build_tokenizer

USUAL_VOCABULARIES = {
    "GPT2BPETokenizer": 50257,
    "Llama2Tokenizer": 32000,
    "Llama3Tokenizer": 128256,
    "TikTokenizer": 2**17,
}
LONGEST_ASSUMED = 4096  # Models' stated contexts are far longer than what they were mostly trained on.


def without_launcher(argv: Sequence[str]) -> tuple[list[str], int | None]:
    """The flags of a whole command, such as `torchrun ... pretrain_gpt.py FLAGS`, and the ranks that it launches."""
    words = list(argv)
    if not words or words[0].startswith("-"):
        return words, None
    endings = "pretrain_gpt.py", "pretrain", "megafp8 train"
    end = next((at for at in range(len(words)) if " ".join(words[: at + 1]).endswith(endings)), None)
    if end is None:
        raise UserError(f"{words[0]!r} is no flag. Give the training flags, or the whole command with pretrain_gpt.py.")
    sizes = dict(re.findall(r"--(nnodes|nproc)(?:[-_]per[-_]node)?[ =](\S+)", " ".join(words[:end])))
    counts = [size.partition(":")[0] for size in sizes.values()]  # An elastic job must fit on its fewest nodes.
    flags = words[end + 1 :]
    if all(count.isdecimal() and int(count) for count in counts):
        ranks = math.prod(map(int, counts)) if counts else None
        return flags, ranks
    if not any(word.partition("=")[0] == "--gpus" for word in flags):
        raise UserError(f"The launcher's {' x '.join(sizes.values())} ranks are not a count. Give --gpus.")
    return flags, None


def typed_config(values: dict[str, Any], model: str | None) -> tuple[Config, list[str]]:
    """The flags that training would need, and the assumptions among them. Typed flags override the `model`'s."""
    config = Config.from_values(values)
    assumed = {}
    named = config.checkpoint.pretrained_checkpoint or config.checkpoint.load
    if not model and named and config.checkpoint.use_checkpoint_args and not _checkpoint_path(config):
        model = named
    if model:
        described = model_values(model)
        if "seq_length" not in described:
            assumed["seq_length"] = min(described["max_position_embeddings"] or LONGEST_ASSUMED, LONGEST_ASSUMED)
        if described.get("position_embedding_type") in ROTARY_TYPES:
            described.pop("max_position_embeddings", None)
        if not config.precision.fp16:
            assumed["bf16"] = True
        values = layered(described, values)
    assumed["micro_batch_size"] = 1
    assumed = {name: value for name, value in assumed.items() if name not in values}
    config = Config.from_values(assumed | values)
    words = {"seq_length": "--seq-length {}", "bf16": "--bf16", "micro_batch_size": "--micro-batch-size {}"}
    return config, [words[name].format(value) for name, value in assumed.items()]


def completed(config: Config, gpus: int | None) -> tuple[Config, list[str]]:
    """`config` with all that a run learns at start-up, and stand-ins for the settings that take no memory."""
    parallel, rate, batch = config.parallel, config.rate, config.batch
    assumed: list[str] = []
    if path := _checkpoint_path(config):
        config = reconciled(config, open_folder(path, flags=config))
        config = config.replace(vocabulary=max(config.model.vocabulary, _asked_rows(config)))
    else:
        vocabulary, assumed = _vocabulary(config)
        config = config.replace(vocabulary=vocabulary)
    changes: dict[str, Any] = {"world_size": gpus or parallel.copy_ranks * parallel.pp}
    if config.compute.device == "auto":
        changes["device"] = "cuda"
    if rate.lr is None:
        changes["lr"] = max(rate.min_lr, rate.lr_warmup_init)
    if batch.train_iters is None and batch.train_samples is None and config.length.train_tokens is None:
        in_samples = rate.lr_decay_samples or rate.lr_warmup_samples or rate.lr_wsd_decay_samples
        changes["train_samples" if in_samples else "train_iters"] = 0
    if config.eval.skip_train:
        assumed.append("a training step, which holds more activations than --skip-train will")
    return config.replace(**changes), assumed


def _checkpoint_path(config: Config) -> Path | None:
    """The one that the run would start from, if it is on this machine."""
    names = filter(None, (config.checkpoint.load, config.checkpoint.pretrained_checkpoint))
    return next((path for name in names for path in locate(name, hub=False)), None)


def _asked_rows(config: Config) -> int:
    """Those to which the flags would grow a checkpoint's vocabulary; 0 if they name no size that is at hand."""
    settings = config.tokenizer
    source = settings.tokenizer_model or settings.vocab_file
    if settings.padded_vocab_size or not source:
        return settings.padded_vocab_size or settings.vocab_size or 0
    if Path(source).exists():
        with contextlib.suppress(UserError):
            return build_tokenizer(settings).vocab_size
    return 0


def _vocabulary(config: Config) -> tuple[int, list[str]]:
    settings = config.tokenizer
    problem = ""
    if settings.padded_vocab_size:
        return settings.padded_vocab_size, []
    source = settings.tokenizer_model or settings.vocab_file
    if source and (Path(source).exists() or not settings.vocab_size):  # A given size saves a download.
        try:
            return build_tokenizer(settings).vocab_size, []
        except UserError as error:
            problem = f" {error}"
    if settings.vocab_size:
        assumed = [f"that the tokenizer has {settings.vocab_size:,} tokens"] if source else []
        return settings.vocab_size, assumed
    if usual := USUAL_VOCABULARIES.get(settings.tokenizer_type):
        return usual, [f"{usual:,} tokens, as is usual for {settings.tokenizer_type} (--vocab-size changes that)"]
    raise UserError(f"The plan needs the size of the vocabulary. Give --vocab-size.{problem}")
