"""A whole run's settings, and the command line that makes them."""

import dataclasses
import functools
import typing
from collections.abc import Collection, Sequence
from dataclasses import dataclass
from typing import Any

from megafp8.config.balancing import WITHOUT_EXPERTS, BalancingConfig
from megafp8.config.checkpoint import CheckpointConfig
from megafp8.config.data import DataConfig, TokenizerConfig
from megafp8.config.extension import ExtensionConfig
from megafp8.config.fim import FimConfig
from megafp8.config.flags import IDLE, Parser, build, field_names, flag_fields, spelling
from megafp8.config.layers import UNSET, NamedModel, over_model, require_model
from megafp8.config.length import LengthConfig
from megafp8.config.model import EXPERTS, ComputeConfig, ModelConfig, PrecisionConfig, RandomConfig
from megafp8.config.muon import MuonConfig
from megafp8.config.optimizer import BatchConfig, OptimizerConfig, RateConfig
from megafp8.config.parallel import ParallelConfig
from megafp8.config.parser import TrainingParser
from megafp8.config.presets import preset_flags
from megafp8.config.run import ControlConfig, EvalConfig, LogConfig
from megafp8.config.sft import SftConfig
from megafp8.extension.definition import NO_EXTENSION, Extension

# The fields that have no work in a dense model.
EXPERT_FLAGS = ("num_experts", *EXPERTS, *field_names(BalancingConfig), "moe_layer_recompute")


@dataclass(frozen=True)
class Config:
    """The settings of a run. Make one with `from_args`; its attributes are internal."""

    model: ModelConfig
    random: RandomConfig
    precision: PrecisionConfig
    compute: ComputeConfig
    parallel: ParallelConfig
    batch: BatchConfig
    length: LengthConfig
    rate: RateConfig
    optimizer: OptimizerConfig
    muon: MuonConfig
    balancing: BalancingConfig
    tokenizer: TokenizerConfig
    data: DataConfig
    fim: FimConfig
    sft: SftConfig
    eval: EvalConfig
    checkpoint: CheckpointConfig
    log: LogConfig
    control: ControlConfig
    extension: ExtensionConfig
    user_code: Extension = NO_EXTENSION  # What `--extension` names, or what `train` was given.
    given: frozenset[str] = frozenset()  # Names of the fields that the command line, a file or `--model` set.
    idle: tuple[tuple[str, str], ...] = ()  # Megatron's flags that were given to no effect, and what to say of each.
    notes: tuple[str, ...] = ()  # Lines for the start-up summary, such as the flags without effect.
    unread_model: NamedModel | None = None  # A `--model` that is no preset. One rank reads it, when the job starts.

    def __post_init__(self) -> None:
        if self.parallel.has_experts != (has_experts := bool(self.model.num_experts)):
            object.__setattr__(self, "parallel", dataclasses.replace(self.parallel, has_experts=has_experts))

    @classmethod
    def from_args(cls, argv: Sequence[str]) -> "Config":
        """Parse Megatron's flags. A bad one raises a `ValueError` that says how to fix it."""
        return cls.from_values(cls.parser().read([str(word) for word in argv]))

    @classmethod
    def parser(cls, prog: str = "pretrain_gpt.py", description: str = "Pretrain a GPT or Llama model.") -> Parser:
        """The training flags. A subcommand adds its own, and hands what it read to `from_values`."""
        return TrainingParser(prog, description, sections().values(), cls._without_work)

    @classmethod
    def _without_work(cls, values: dict[str, Any], fields: Collection[str]) -> dict[str, str]:
        from megafp8.config.idle import idle_in_any_job  # That module is written against this class.

        return idle_in_any_job(cls.from_values(values), fields)

    @classmethod
    def from_values(cls, values: dict[str, Any]) -> "Config":
        unread_model = None
        if model := values.get("model"):
            require_model(model)
            if preset := preset_flags(model):
                own = {name: value for name, value in values.items() if name != "model"}
                values = over_model(cls.parser().read(preset), own)
            else:
                unread_model = NamedModel(model, tuple(values.get(UNSET, ())))
        if values.get("optimizer") == "dist_muon":
            values = values | {"optimizer": "muon", "use_distributed_optimizer": True}
        idle = dict(values.get(IDLE, ()))
        if "nproc" in values:
            idle["--nproc"] = "only `megafp8 train` starts ranks"
        if not (values.get("num_experts") or unread_model or values.get("use_checkpoint_args")):
            idle |= _idle_without_experts(values)
            values = {name: value for name, value in values.items() if name not in EXPERT_FLAGS}
        built: dict[str, Any] = {name: build(section, values) for name, section in sections().items()}
        return cls(
            **built,
            user_code=built["extension"].loaded(),
            given=frozenset(values) - {IDLE, UNSET, "model", "nproc"},
            idle=tuple(idle.items()),
            unread_model=unread_model,
        )

    def without_expert_flags(self) -> "Config":
        """As `from_values` makes it for a dense model, once a checkpoint has shown that this is one."""
        idle = dict(self.idle) | _idle_without_experts(self.given)
        return dataclasses.replace(
            self,
            model=self.model.without_idle_experts(),
            balancing=BalancingConfig(),
            compute=dataclasses.replace(self.compute, moe_layer_recompute=False),
            given=self.given.difference(EXPERT_FLAGS),
            idle=tuple(idle.items()),
        )

    def flags(self) -> dict[str, Any]:
        """Every flag's value, by its field's name."""
        return {
            field.name: getattr(getattr(self, name), field.name)
            for name, section in sections().items()
            for field in flag_fields(section)
        }

    def values(self) -> dict[str, Any]:
        """The flags that were given or are not at their defaults, from which `from_values` makes these settings."""
        defaults = Config.from_values({}).flags()
        return {
            name: list(value) if isinstance(value, tuple) else value
            for name, value in self.flags().items()
            if name in self.given or value != defaults[name]
        }

    def replace(self, **changes: Any) -> "Config":
        """A copy with some fields changed, in whichever sections they live."""
        parts = {}
        for name, section in sections().items():
            own = {
                field.name: changes.pop(field.name) for field in dataclasses.fields(section) if field.name in changes
            }
            if own:
                parts[name] = dataclasses.replace(getattr(self, name), **own)
        return dataclasses.replace(self, **{**parts, **changes})

    @classmethod
    def of_model(cls, model: ModelConfig, user_code: Extension) -> "Config":
        """A whole model in one process, with every other flag at its default."""
        return dataclasses.replace(cls.from_values({}), model=model, user_code=user_code)

    @property
    def bf16_gradients(self) -> bool:
        return (self.parallel.grad_reduce_in_bf16 and self.precision.bf16) or self.optimizer.main_grads_dtype == "bf16"


def _idle_without_experts(given: Collection[str]) -> dict[str, str]:
    """Their values are then dropped, so that no checkpoint records them, and a change to them is none to the run."""
    return {spelling(name): WITHOUT_EXPERTS for name in EXPERT_FLAGS if name in given}


@functools.cache
def sections() -> dict[str, type]:
    hints = typing.get_type_hints(Config)
    return {name: hint for name, hint in hints.items() if isinstance(hint, type) and dataclasses.is_dataclass(hint)}
