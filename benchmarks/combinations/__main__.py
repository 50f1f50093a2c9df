"""The command: try the combinations that it names, and report."""

import argparse
import contextlib
import io
import itertools
import sys
import tempfile
from collections.abc import Sequence
from pathlib import Path

import torch
import transformers

import benchmarks.combinations
from benchmarks.combinations.crew import Crew
from benchmarks.combinations.draw import Combination, combinations
from benchmarks.combinations.runs import Data
from benchmarks.combinations.trial import Outcome, summary, tried

SHOWN_PROBLEMS = 6  # Of each check.


def main(argv: Sequence[str] | None = None) -> int:
    description = benchmarks.combinations.__doc__
    parser = argparse.ArgumentParser(description=description, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--count", type=int, default=300, help="How many combinations to try.")
    parser.add_argument("--first", type=int, default=0, help="The number of the first one.")
    parser.add_argument("--only", type=int, nargs="+", metavar="N", help="Try these instead.")
    parser.add_argument("--seed", type=int, default=0)
    options = parser.parse_args(argv)
    numbers = set(options.only or range(options.first, options.first + options.count))
    if min(numbers, default=-1) < 0:
        parser.error("name at least one combination, and number them from 0")

    torch.set_num_threads(1)
    transformers.logging.set_verbosity_error()
    transformers.logging.disable_progress_bar()
    outcomes = []
    with tempfile.TemporaryDirectory() as folder, contextlib.closing(Crew()) as crew:
        with contextlib.redirect_stdout(io.StringIO()):
            data = Data.written(Path(folder))
        for combination in itertools.islice(combinations(options.seed), max(numbers) + 1):
            if combination.number in numbers:
                outcomes.append(tried(combination, crew, data))
                _report(combination, outcomes[-1], options.seed)
    print("", *summary(outcomes), sep="\n")
    return int(any(outcome.problems for outcome in outcomes))


def _report(combination: Combination, outcome: Outcome, seed: int) -> None:
    verdict = "FAILED" if outcome.problems else "refused" if outcome.refused else "passed"
    print(f"{combination.number:3} {verdict}: {', '.join([*combination.chosen, *combination.first.chosen])}")
    if outcome.problems:
        print(f"    on {combination.first.layout.ranks} ranks: {combination.flags(combination.first)}")
        other = combination.other.flags("experts" in combination.chosen)
        print(f"    then on {combination.other.layout.ranks}: {' '.join(other.split())}")
        for check, found in itertools.groupby(outcome.problems, key=lambda problem: problem[0]):
            problems = [problem for _, problem in found]
            for problem in problems[:SHOWN_PROBLEMS]:
                print(f"    {check}: {problem}")
            if len(problems) > SHOWN_PROBLEMS:
                print(f"    {check}: and {len(problems) - SHOWN_PROBLEMS} more")
        print(f"    To repeat it: python -m benchmarks.combinations --seed {seed} --only {combination.number}")
    sys.stdout.flush()


if __name__ == "__main__":
    sys.exit(main())
