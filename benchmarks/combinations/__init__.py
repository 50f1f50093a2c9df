"""Try seeded random combinations of features, since faults live where two of them meet.

python -m benchmarks.combinations [--count N] [--first N] [--only N ...] [--seed N]

Each combination trains a tiny model on up to four ranks on the CPU. It is compared with one process, resumed at its own
layout and at another, exported, and planned. Or it is refused before allocation, by a message that names the pair.
Combination N of a seed is the same on every machine. The exit status is 1 after a failure.
"""
