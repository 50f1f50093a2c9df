"""Draw combination N of a seed.

Independent draws would miss many pairs of rare features. So each combination is that one of several candidates which
has the most pairs that the combinations before it lack.
"""

import itertools
import math
import random
from collections.abc import Collection, Iterator
from dataclasses import dataclass
from typing import NamedTuple

from benchmarks.combinations.features import AXES, REFUSED, ROLES, Role

CANDIDATES = 24
RANKS = {1: 0.08, 2: 0.68, 3: 0.04, 4: 0.2}  # With the share of combinations that has each number.
OTHER_RANKS = {1: 0.25, 2: 0.66, 3: 0.03, 4: 0.06}  # The same for the layout that it resumes at.
REFUSED_EVERY = 19
MICRO_BATCH = 2

Chosen = dict[str, str]  # Features' names, each with the flags that were drawn for it.


class Layout(NamedTuple):
    tp: int = 1
    cp: int = 1
    pp: int = 1
    dp: int = 1
    ep: int = 1
    etp: int = 1

    @property
    def ranks(self) -> int:
        return self.tp * self.cp * self.pp * self.dp

    @property
    def features(self) -> Chosen:
        sizes = {name.upper(): size for name, size in self._asdict().items()} | {"copies": self.dp * self.cp}
        return {name: "" for name, size in sizes.items() if size > 1}


class Execution(NamedTuple):
    """One way to carry out a combination."""

    layout: Layout
    chosen: Chosen

    @property
    def virtual_stages(self) -> int:
        return 2 if "virtual stages" in self.chosen else 1

    def flags(self, experts: bool) -> str:
        layout = self.layout
        sizes = {"tensor-model": layout.tp, "context": layout.cp, "pipeline-model": layout.pp}
        if experts:
            sizes |= {"expert-model": layout.ep, "expert-tensor": layout.etp}
        offloaded = [flags for name, flags in self.chosen.items() if name.startswith("offloaded")]
        parts = [
            *(f"--{name}-parallel-size {size}" for name, size in sizes.items()),
            *(flags for name, flags in self.chosen.items() if not name.startswith("offloaded")),
            *(["--offload", *offloaded] if offloaded else []),
        ]
        fewest = 0 if self.virtual_stages == 1 else self.virtual_stages
        return " ".join(parts).format(fewest=fewest, instances=2 if layout.dp * layout.cp == 4 else 1)


ONE_PROCESS = Execution(Layout(), {})


@dataclass(frozen=True)
class Combination:
    number: int
    chosen: Chosen  # All but the features of execution.
    first: Execution
    other: Execution  # Where it resumes.
    layers: int
    global_batch: int

    @property
    def features(self) -> set[str]:
        return {*self.chosen, *self.first.chosen}

    @property
    def is_rounded(self) -> bool:
        return any(ROLES[name] is Role.ROUNDING and name != "FP32" for name in self.chosen)

    def flags(self, execution: Execution, rounded: bool = True) -> str:
        own = [flags for name, flags in self.chosen.items() if rounded or ROLES[name] is not Role.ROUNDING]
        sizes = f"--num-layers {self.layers} --micro-batch-size {MICRO_BATCH} --global-batch-size {self.global_batch}"
        return " ".join(" ".join([sizes, *own, execution.flags("experts" in self.chosen)]).split())

    def why_not_as_one_process(self, layout: Layout) -> str | None:
        """The feature whose mathematics, as the manual says, is another at this layout."""
        sizes_that_matter = {
            "attention dropout": ("tp", "cp"),  # Each rank draws the masks of its own heads.
            "capacity": ("tp", "cp"),  # It is a share of each rank's tokens.
            "global balancing": ("dp",),
            "blockwise Muon": ("tp", "etp"),
        }
        for name, sizes in sizes_that_matter.items():
            if name in self.chosen and any(getattr(layout, size) > 1 for size in sizes):
                return name
        return None


def refusals(features: Collection[str]) -> list[tuple[str, ...]]:
    return [names for names in REFUSED if all(name in features for name in names)]


def pairs(features: Collection[str]) -> set[tuple[str, str]]:
    return set(itertools.combinations(sorted(features), 2))


def combinations(seed: int) -> Iterator[Combination]:
    """From number 0 on, without end."""
    covered: set[tuple[str, str]] = set()
    to_refuse = itertools.cycle(REFUSED)
    for number in itertools.count():
        draw = random.Random(f"{seed}/{number}")
        if number % REFUSED_EVERY == REFUSED_EVERY - 1:
            chosen, first = _candidate(draw, ranks=2, refused=[next(to_refuse)])
        else:
            ranks = _weighted(draw, RANKS)
            candidates = [_candidate(draw, ranks, refused=[]) for _ in range(CANDIDATES)]
            chosen, first = max(candidates, key=lambda each: len(pairs({*each[0], *each[1].chosen}) - covered))
            covered |= pairs({*chosen, *first.chosen})
        other = _other_execution(draw, chosen, first)
        stages = max(each.layout.pp * each.virtual_stages for each in (first, other))
        replicas = math.lcm(first.layout.dp, other.layout.dp)
        microbatches = replicas * draw.choice({1: [2, 3], 2: [1, 2, 2]}.get(replicas, [1]))
        yield Combination(number, chosen, first, other, max(stages, draw.choice([2, 2, 3])), MICRO_BATCH * microbatches)


def _candidate(draw: random.Random, ranks: int, refused: list[tuple[str, ...]]) -> tuple[Chosen, Execution]:
    while True:
        chosen = _chosen(draw, {Role.MATHEMATICS, Role.ROUNDING}, present=())
        execution = _execution(draw, ranks, chosen)
        if refusals({*chosen, *execution.chosen}) == refused:
            return chosen, execution


def _other_execution(draw: random.Random, chosen: Chosen, first: Execution) -> Execution:
    if refusals(chosen):
        return ONE_PROCESS
    while True:
        other = _execution(draw, _weighted(draw, OTHER_RANKS), chosen)
        if other.layout != first.layout and not refusals({*chosen, *other.chosen}):
            return other


def _execution(draw: random.Random, ranks: int, chosen: Chosen) -> Execution:
    """Four attention heads and four or eight experts divide by 2 and 4, so 3 is only for PP and DP."""
    sizes = [sizes for sizes in itertools.product(range(1, 5), repeat=4) if math.prod(sizes) == ranks]
    layout = Layout(*draw.choice([each for each in sizes if 3 not in each[:2]]))
    if "experts" in chosen:
        stage = ranks // layout.pp
        cuts = [(ep, etp) for ep, etp in itertools.product((1, 2, 4), repeat=2) if stage % (ep * etp) == 0]
        layout = Layout(*layout[:4], *draw.choices(cuts, weights=[ep for ep, _ in cuts])[0])
    found = layout.features | _chosen(draw, {Role.EXECUTION}, present={*chosen, *layout.features})
    # Eight layers would be slow. And blockwise Muon needs a K/V head for each rank, which `REFUSED` has at TP 2.
    too_deep = layout.pp == 4 and "virtual stages" in found
    if too_deep or (layout.tp == 4 and "blockwise Muon" in chosen and "GQA" in chosen):
        return _execution(draw, ranks, chosen)
    return Execution(layout, found)


def _chosen(draw: random.Random, roles: set[Role], present: Collection[str]) -> Chosen:
    chosen: Chosen = {}
    for axis in AXES:
        if axis.role not in roles:
            continue
        point = draw.random()
        for feature in axis.features:
            point -= feature.chance
            if point < 0:
                if all(need in chosen or need in present for need in feature.needs):
                    chosen[feature.name] = draw.choice(feature.spellings)
                break
    return chosen


def _weighted(draw: random.Random, shares: dict[int, float]) -> int:
    return draw.choices(list(shares), list(shares.values()))[0]
