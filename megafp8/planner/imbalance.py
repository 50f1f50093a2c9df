"""How many tokens the plan gives a rank's experts, over their even share. A dry run has no router to ask."""

from typing import NamedTuple

from megafp8.config import Config
from megafp8.model.experts.capacity import capacity_of

USUAL_IMBALANCE = 1.5  # An assumption, not a measurement. It is applied to every layer and microbatch at once.
FLAG = "--moe-planned-imbalance"


class Imbalance(NamedTuple):
    factor: float
    bound: str | None  # What keeps every run within the factor. None if it is only an allowance.

    def __str__(self) -> str:
        times = "" if self.factor == 1 else f"{self.factor:.3g} times "
        load = f"The plan gives a rank's experts {times}their even share of the tokens, in every layer."
        if self.bound:
            return f"{load} They cannot get more, since {self.bound}."
        return f"{load} A router may send more; {FLAG} changes this allowance."


def planned_imbalance(config: Config) -> Imbalance:
    """The allowance, unless no routing can reach it. A capacity takes the place of the usual allowance."""
    model, ep, allowed = config.model, config.parallel.ep, config.balancing.moe_planned_imbalance
    if not model.num_experts:
        return Imbalance(1.0, "there are none")
    topk = model.moe_router_topk
    reason = "every rank has a part of all experts" if ep == 1 else "a token goes to an expert only once"
    options = [Imbalance(min(topk, model.num_experts // ep) * ep / topk, reason)]
    factor = config.balancing.capacity_factor
    if factor is not None and ep * config.parallel.etp > 1:  # A rank on its own has rows for every pair.
        tokens = config.batch.micro_batch_size * config.data.seq_length // (config.parallel.cp * config.parallel.tp)
        share = tokens * topk / model.num_experts
        capacity = capacity_of(tokens * topk, model.num_experts, factor)
        options.append(Imbalance(capacity / share, "their capacity drops the rest"))
    if allowed or factor is None:
        options.append(Imbalance(allowed or USUAL_IMBALANCE, None))
    return min(options, key=lambda option: option.factor)


def imbalance_as_a_cause(config: Config) -> list[str]:
    """For the report of a run that ran out of memory: a sentence, if its routing may have gone beyond the plan."""
    imbalance = planned_imbalance(config)
    if imbalance.bound:
        return []
    return [
        f"Imbalance among the experts may be the cause: a router that sends this rank over {imbalance.factor:.3g} "
        "times its share of the tokens outgrows the plan. `megafp8 report` shows the loads. Even them out with "
        f"--moe-aux-loss-coeff, bound them with --moe-expert-capacity-factor, or plan for more with {FLAG}."
    ]
