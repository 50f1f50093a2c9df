"""Record a run's extension in its checkpoints, and hold a later run's extension to that record.

Code may be moved and renamed, so two extensions are compared by what they build. Names are only for the messages.
"""

import dataclasses

from megafp8.checkpoint.interface import Checkpoint, ExtensionRecord
from megafp8.config import Config, ModelConfig
from megafp8.errors import UserError
from megafp8.extension.definition import Extension
from megafp8.model.freezing import is_frozen
from megafp8.model.outline import outline, untrained_names
from megafp8.optim.adamw import AdamW
from megafp8.optim.slots import is_expert_bias
from megafp8.optim.torch_rule import users_rule

NO_RULE = "no optimizer"
HOW_TO_GIVE = "with --extension MODULE:NAME, or as an argument of train or load_model"


def record_of(config: Config) -> ExtensionRecord | None:
    extension = config.user_code
    if not extension.name:
        return None
    model = outline(config.model, extension)
    is_standard = model.blocks == outline(config.model).blocks
    rules = dict.fromkeys(model.frozen, NO_RULE)
    for parameter in model.trained:
        if rule := users_rule(extension, parameter):
            rules[parameter.name] = rule.name
    return ExtensionRecord(
        name=extension.name,
        doors=extension.doors,
        blocks=None if is_standard else model.blocks,
        shapes=None if is_standard else {name: list(shape) for name, shape in model.shapes.items()},
        rules=rules,
    )


def require_extension(checkpoint: Checkpoint, extension: Extension) -> None:
    """Without the extension that built its blocks, a checkpoint's weights have no meaning."""
    saved = checkpoint.extension
    if saved and saved.blocks and not extension.block:
        lack = f", but {extension.name} has no block" if extension.name else ""
        raise UserError(
            f"{checkpoint.path} has layers from the extension {saved.name}{lack}. A checkpoint holds no code, "
            f"so give that extension again: {HOW_TO_GIVE}."
        )


def require_same_model(checkpoint: Checkpoint, model: ModelConfig, extension: Extension, advice: str = "") -> None:
    require_extension(checkpoint, extension)
    if difference := _difference(checkpoint, model, extension):
        owner = f"the extension {checkpoint.extension.name}" if checkpoint.extension else "no extension"
        raise UserError(
            f"{checkpoint.path} was trained with {owner}, and {extension.name} builds another model: {difference}. "
            f"Use what it was trained with{advice}."
        )


def notes_on_resuming(checkpoint: Checkpoint, config: Config, with_state: bool) -> list[str]:
    """The run goes on as it was. So the model must be the same, and nothing else may fall away unnoticed."""
    saved, extension = checkpoint.extension, config.user_code
    require_same_model(checkpoint, config.model, extension, ", or give --finetune to start anew from these weights")
    if saved and not extension.name and set(saved.doors) - {"callbacks"} and not config.eval.skip_train:
        raise UserError(
            f"{checkpoint.path} was trained with the extension {saved.title}. Give it "
            f"again, {HOW_TO_GIVE}. To go on without it, give an empty megafp8.Extension(name=...) or --finetune."
        )
    if with_state and checkpoint.has_state and (change := changed_rule(checkpoint, config)):
        raise UserError(
            f"{checkpoint.path} holds the state of another optimizer: {change}. Use the same one, or give "
            "--no-load-optim to start all of its state afresh."
        )
    before, now = _described(saved), _described(record_of(config))
    return [] if before == now else [f"the checkpoint was trained with {before}, and this run has {now}"]


def changed_rule(checkpoint: Checkpoint, config: Config) -> str | None:
    """The first parameter whose rule is not the saved one. Two rules may give one name to different state."""
    if checkpoint.uses_muon != config.optimizer.uses_muon:
        then = "muon" if checkpoint.uses_muon else "adam"
        return f"this run has --optimizer {config.optimizer.optimizer}, and the checkpoint's had --optimizer {then}"
    ours, theirs = (record.rules if record else {} for record in (record_of(config), checkpoint.extension))
    built_in = "--optimizer muon" if checkpoint.uses_muon else AdamW.name
    for name in {**ours, **theirs}:
        now, then = ours.get(name, built_in), theirs.get(name, built_in)
        if now != then and not is_expert_bias(name):  # No rule has state for that.
            return f"{name} is updated by {now}, and was by {then}"
    if patterns := (checkpoint.flags or {}).get("freeze"):
        untrained = untrained_names(config)
        for name in outline(config.model, config.user_code).shapes:
            if is_frozen(name, patterns) and name not in untrained:
                return f"{name} trains, and was frozen by --freeze"
    return None


def notes_on_starting_from(checkpoint: Checkpoint, config: Config) -> list[str]:
    """A new run may add layers to the weights that it starts from, and leave layers out."""
    if not (difference := _difference(checkpoint, config.model, config.user_code)):
        return []
    ours, theirs = outline(_before_growth(config.model, checkpoint), config.user_code).shapes, checkpoint.shapes()
    for name, shape in ours.items():
        if theirs.get(name, shape) != shape:
            raise UserError(
                f"The extension gives {name} the shape {list(shape)}, but it is {list(theirs[name])} in "
                f"{checkpoint.path}. Make them agree, or give that layer another name so that it starts anew."
            )
    notes = [f"the extension builds another model than the checkpoint's: {difference}"]
    if new := [name for name in ours if name not in theirs]:
        notes.append(f"not in the checkpoint, and so initialised anew: {_some(new)}")
    if unused := [name for name in theirs if name not in ours]:
        notes.append(f"in the checkpoint, but left out: {_some(unused)}")
    return notes


def _difference(checkpoint: Checkpoint, model: ModelConfig, extension: Extension) -> str | None:
    """The first between the checkpoint's model and the one that `extension` builds."""
    saved = checkpoint.extension
    if not (extension.block or (saved and saved.blocks)):
        return None
    ours, shapes = outline(_before_growth(model, checkpoint), extension), checkpoint.shapes()
    blocks = saved.blocks if saved and saved.blocks else outline(checkpoint.model).blocks
    for number, (now, then) in enumerate(zip(ours.blocks, blocks, strict=True)):
        if now != then:
            return f"layer {number} is {' + '.join(now)}, and was {' + '.join(then)}"
    for name in {**ours.shapes, **shapes}:
        if ours.shapes.get(name) != shapes.get(name):
            return f"{name} is {_shape(ours.shapes.get(name))}, and was {_shape(shapes.get(name))}"
    return None


def _before_growth(model: ModelConfig, checkpoint: Checkpoint) -> ModelConfig:
    return dataclasses.replace(model, vocabulary=checkpoint.model.vocabulary)


def _described(record: ExtensionRecord | None) -> str:
    return f"the extension {record.title}" if record else "no extension"


def _shape(shape: tuple[int, ...] | None) -> str:
    return "absent" if shape is None else str(list(shape))


def _some(names: list[str]) -> str:
    return ", ".join(names[:3]) + (f" and {len(names) - 3} more" if len(names) > 3 else "")
