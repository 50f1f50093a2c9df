"""The flags that `--model` stands for: a preset's, or those of a Hugging Face model's `config.json`."""

from megafp8.config import Config
from megafp8.config.flags import changed_flags
from megafp8.config.layers import UNSET, Values, over_model
from megafp8.config.model import ROTARY_TYPES
from megafp8.config.presets import PRESETS, preset_flags
from megafp8.console import remark_notes
from megafp8.errors import UserError
from megafp8.formats.huggingface.reader import read_description


def model_values(name: str) -> Values:
    if flags := preset_flags(name):
        return Config.parser().read(flags)
    try:
        described = read_description(name)
    except UserError as error:
        raise UserError(f"{name} is none of the presets ({', '.join(PRESETS)}). {error}") from None
    remark_notes(described.notes)
    model = described.model
    values = changed_flags(model)
    dropout = {"hidden_dropout": 0.0, "attention_dropout": 0.0} if model.swiglu else {}
    return {"max_position_embeddings": 0, **values, **dropout, "vocab_size": model.vocabulary}


def with_model_read(config: Config, described: Values) -> Config:
    """`config` with the `model_values` of its unread model beneath its own flags."""
    assert config.unread_model
    name, unset = config.unread_model
    if described.get("position_embedding_type") in ROTARY_TYPES or not described["max_position_embeddings"]:
        described = {field: value for field, value in described.items() if field != "max_position_embeddings"}
    values = over_model(described, config.values() | {UNSET: unset})
    added = {field: value for field, value in values.items() if field in config.flags().keys() - config.given}
    notes = config.notes
    if not (config.checkpoint.pretrained_checkpoint or config.checkpoint.load):
        notes += (f"--model gives only the architecture; for the weights too, give --pretrained-checkpoint {name}",)
    return config.replace(**added, given=config.given | added.keys(), unread_model=None, notes=notes)
