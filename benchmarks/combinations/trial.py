"""Try one combination, and sum up many."""

import collections
import tempfile
import traceback
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from pathlib import Path

from benchmarks.combinations.checks import CHECKS
from benchmarks.combinations.crew import Crew, Refused
from benchmarks.combinations.draw import Combination, refusals
from benchmarks.combinations.features import REFUSED
from benchmarks.combinations.runs import Data, LeftOut, Runs


@dataclass
class Outcome:
    refused: tuple[str, ...] = ()  # The features.
    made: list[str] = field(default_factory=list)  # Checks.
    left_out: dict[str, str] = field(default_factory=dict)  # By check, the reason.
    problems: list[tuple[str, str]] = field(default_factory=list)  # Each with its check.


def tried(combination: Combination, crew: Crew, data: Data, checks: Sequence[str] = tuple(CHECKS)) -> Outcome:
    expected = next(iter(refusals(combination.features)), ())
    with tempfile.TemporaryDirectory() as folder:
        runs = Runs(combination, crew, data, Path(folder))
        try:
            _ = runs.whole
        except Refused as refusal:
            return Outcome(expected, problems=[("refusal", each) for each in _judged(str(refusal), expected)])
        except Exception:
            return Outcome(problems=[("launch", traceback.format_exc())])
        if expected:
            return Outcome(problems=[("refusal", f"it trains, though {' with '.join(expected)} is to be refused")])
        outcome = Outcome()
        for name in checks:
            try:
                for problem in CHECKS[name](runs):  # Those from before a part is left out still count.
                    outcome.problems.append((name, problem))
                outcome.made.append(name)
            except LeftOut as reason:
                outcome.left_out[name] = str(reason)
            except Exception:
                outcome.problems.append((name, traceback.format_exc()))
        return outcome


def _judged(message: str, expected: tuple[str, ...]) -> Iterator[str]:
    if not expected:
        yield f"no pair of its features is known to be refused: {message}"
    elif missing := [word for word in REFUSED[expected] if word not in message]:
        yield f"the message does not name {' or '.join(missing)}: {message}"


def summary(outcomes: Sequence[Outcome]) -> Iterator[str]:
    refused = collections.Counter(" with ".join(each.refused) for each in outcomes if each.refused)
    failed = sum(bool(each.problems) for each in outcomes)
    run = len(outcomes) - refused.total()
    yield f"{len(outcomes)} combinations: {run} run, {refused.total()} refused, {failed} failed"
    for pair, count in refused.items():
        yield f"  refused {count:4}  {pair}"
    for check in CHECKS:
        yield f"{check}: {sum(check in each.made for each in outcomes)} made"
        reasons = collections.Counter(each.left_out[check] for each in outcomes if check in each.left_out)
        for reason, count in reasons.most_common():
            yield f"  left out {count:3}  {reason}"
