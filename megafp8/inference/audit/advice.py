"""Choose the flags to recommend. Blame only says what to try: every change is run, and kept if it helps enough.

The changes are tried from the cheapest on, each on top of those that were kept, until the trouble is gone.
"""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace

from megafp8.inference.audit.blame import Blame
from megafp8.inference.audit.trials import Trial, Trials
from megafp8.inference.flags import Casting
from megafp8.model.sketch import HARMLESS_ERROR

BLAMED_FROM = 0.1  # Of a layer's own error. Rounding alone gives 0.04 in E4M3, and 0.06 with E5M2.
OUTLIER_FROM = 20.0  # Times the other channels. In a small, sound model the largest is under 10.
# The share of the error that may be left, for a change to be worth it. Fewer casts and E4M3 gradients take up to 30%
# off any model's error. So without a layer to blame, a change must do more than that.
WORTH_WITH_BLAME, WORTH_WITHOUT = 0.8, 0.5
MORE_EXACT = {"delayed": ("tensorwise", "blockwise"), "tensorwise": ("blockwise",), "blockwise": ()}


class Adviser:
    """All ranks make one together, and come to the same advice."""

    def __init__(self, trials: Trials, start: Casting) -> None:
        self._trials, self._start = trials, start
        castings = list(dict.fromkeys([start, replace(start, fp8_recipe="blockwise")]))
        found = trials.blames(castings)
        self._first_blames, self._blockwise_blames = found[0], found[-1]

    def blames(self, casting: Casting) -> Mapping[str, Blame]:
        """Of the layers that it has in FP8."""
        found = self._blockwise_blames if casting.fp8_recipe == "blockwise" else self._first_blames
        exact = {} if casting.fp8_wgrad else {"weight_gradient": 0.0}
        return {name: found[name]._replace(**exact) for name in self._trials.in_fp8(casting)}

    def blamed(self, casting: Casting) -> list[str]:
        """The layers whose own errors are more than rounding, from the worst on."""
        errors = {name: blame.own_error for name, blame in self.blames(casting).items()}
        return sorted((name for name in errors if errors[name] > BLAMED_FROM), key=errors.__getitem__, reverse=True)

    def best(self) -> Trial:
        """That of the start, if nothing is to be recommended."""
        best = self._with_blamed(self._trials.of(self._start))
        for recipe in MORE_EXACT[self._start.fp8_recipe]:
            best = self._with_blamed(self._better(best, replace(best.casting, fp8_recipe=recipe)))
        if best.casting.fp8_activations is not False:
            best = self._better(best, replace(best.casting, fp8_activations=False))
        return self._with_amplified(best)

    def is_troubled(self, trial: Trial) -> bool:
        return trial.error > HARMLESS_ERROR or bool(self.blamed(trial.casting))

    def _with_blamed(self, best: Trial) -> Trial:
        for casting in _keeping_more(best.casting, self.blamed(best.casting)):
            best = self._better(best, casting)
        return best

    def _with_amplified(self, best: Trial) -> Trial:
        """A layer may round as well as any, while an outlier amplifies that. Few are tried only if many would help."""
        castings = list(_keeping_more(best.casting, self._amplified(best.casting)))
        if castings and self._better(best, castings[-1], follows_blame=False) is not best:
            for casting in castings:
                best = self._better(best, casting, follows_blame=False)
        return best

    def _amplified(self, casting: Casting) -> list[str]:
        """The likeliest layers: a quarter of all, or in a small model up to four. Without an outlier there are none."""
        blames = self.blames(casting)
        widest = max(blames, key=lambda name: blames[name].outlier, default=None)
        if widest is None or not blames[widest].outlier > OUTLIER_FROM:
            return []
        ranked = sorted(blames, key=lambda name: (name == widest, blames[name].noise_share), reverse=True)
        return ranked[: max(len(ranked) // 4, min(4, len(ranked) // 2))]

    def _better(self, best: Trial, casting: Casting, follows_blame: bool = True) -> Trial:
        if not self.is_troubled(best):
            return best
        has_blame = follows_blame and bool(self.blamed(best.casting))
        trial = self._trials.of(casting)
        if trial.error < (WORTH_WITH_BLAME if has_blame else WORTH_WITHOUT) * best.error:
            return trial
        # In a deep model, one ruined gradient hardly shows in the mean.
        mends_worst = has_blame and trial.worst_error < WORTH_WITHOUT * best.worst_error
        return trial if mends_worst else best


def _keeping_more(casting: Casting, layers: Sequence[str]) -> Iterator[Casting]:
    """With the first of these layers in BF16 too, then the first two, the first four, and so on to all of them."""
    for count in sorted({min(2**power, len(layers)) for power in range(len(layers))}):
        yield replace(casting, bf16_layers=(*casting.bf16_layers, *layers[:count]))
