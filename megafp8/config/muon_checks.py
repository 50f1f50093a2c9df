"""Which of Muon's flags do nothing in a run, and which it cannot honour."""

from collections.abc import Iterator

from megafp8.config.config import Config
from megafp8.config.flags import field_names, spelling
from megafp8.config.muon import MuonConfig

_FOR_SPEED = ("--muon-use-syrk",)


def muon_cases(config: Config) -> Iterator[tuple[object, str, str]]:
    """See `idle.Case`."""
    settings = " ".join(field_names(MuonConfig))
    yield not config.optimizer.uses_muon, "with --optimizer adam", settings
    splits_experts = config.parallel.has_experts and config.parallel.etp > 1
    yield config.parallel.tp == 1 and not splits_experts, "without tensor parallelism", "muon_tp_mode"


def muon_problems(config: Config) -> Iterator[str]:
    if not config.optimizer.uses_muon:
        return
    # Beside Adam any such flag is passed over. Here it may be a fork's, which would change the updates.
    known = *_FOR_SPEED, *map(spelling, field_names(MuonConfig))
    unknown = [name for name, _ in config.idle if name.startswith("--muon-") and name not in known]
    if unknown:
        yield f"Cannot honour {', '.join(unknown)}: Muon has no such setting here. `megafp8 train --help` lists them."
    if config.muon.muon_tp_mode == "blockwise" and config.parallel.tp > config.model.kv_heads:
        yield (
            "--muon-tp-mode blockwise needs a share of K and V for each rank of --tensor-model-parallel-size "
            f"{config.parallel.tp}, and --num-query-groups is {config.model.kv_heads}. Drop the mode, or lower TP."
        )
