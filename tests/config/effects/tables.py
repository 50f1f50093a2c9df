"""The tables of this folder map a run to changes of it. Each change starts with the flag that it stands for."""

import pytest


def pairs(table):
    """The run and the change, for each of the changes between semicolons."""
    return [(run, " ".join(change.split())) for run, changes in table.items() for change in changes.split(";")]


def each_change(table, with_command=False):
    """Parametrize a test by `run` and `change`."""
    found = pairs(table)
    ids = [f"{run.split()[0]} {change.split()[0]}" if with_command else change.split()[0] for run, change in found]
    return pytest.mark.parametrize(("run", "change"), found, ids=ids)
