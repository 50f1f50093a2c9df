import contextlib
import gc
import os
from pathlib import Path

import pytest

os.environ["GLOO_SOCKET_IFNAME"] = "lo"
os.environ.setdefault("OMP_NUM_THREADS", "1")
# With more ranks than cores, a thread that is woken often displaces one that holds a lock of gloo's, and gloo spins on
# that lock. Under this policy, which child processes inherit, it waits its turn. Not every system has it.
with contextlib.suppress(AttributeError, OSError):
    os.sched_setscheduler(0, os.SCHED_BATCH, os.sched_param(0))

pytest.register_assert_rewrite("tests.reference", "tests.runs", "tests.engines", "tests.strict")

EXCUSES = ("may not make network namespaces", "cannot download", "needs the network", "set MEGAFP8_GOLDEN")
# Each of these modules has a test of half a minute or more. If that began last, the other cores would have no work.
LONGEST = ("test_install", "test_recipes", "test_history_model", "test_simulator", "test_endurance", "test_torchrun")


@pytest.hookimpl(wrapper=True, optionalhook=True)
def pytest_xdist_auto_num_workers():
    """One more than the cores, since a worker often waits: for a timeout, a launcher, or another's build."""
    return (yield) + 1


@pytest.hookimpl(wrapper=True)
def pytest_collection():
    """The modules and the tests live to the end, so the garbage collector need not visit them again and again."""
    gc.disable()
    try:
        return (yield)
    finally:
        gc.collect()
        gc.freeze()
        gc.enable()


def pytest_collection_modifyitems(items):
    items.sort(key=lambda item: item.path.stem not in LONGEST)


def pytest_runtest_setup(item):
    import torch

    if item.get_closest_marker("gpu") and not torch.cuda.is_available():
        pytest.skip("needs a CUDA device")


@pytest.hookimpl(wrapper=True)
def pytest_runtest_makereport(item):
    """CI installs every tool, so there a skip is a failure, unless it is for want of what cannot be installed.

    That is hardware, rights, a network, or Megatron-LM's files.
    """
    report = yield
    if report.skipped and os.environ.get("MEGAFP8_CI") == "1":
        excused = item.get_closest_marker("gpu") or any(excuse in str(report.longrepr) for excuse in EXCUSES)
        if not excused:
            report.outcome, report.longrepr = "failed", f"must not be skipped in CI: {report.longrepr}"
    return report


@pytest.fixture(scope="session", autouse=True)
def spare_repeats():
    from tests import repeats

    repeats.spare()


@pytest.fixture(scope="session")
def golden():
    """The folder of files that Megatron-LM produced."""
    if not os.environ.get("MEGAFP8_GOLDEN"):
        pytest.skip("set MEGAFP8_GOLDEN to the folder of Megatron-LM's reference files")
    return Path(os.environ["MEGAFP8_GOLDEN"]).resolve()


@pytest.fixture(scope="session")
def corpus(tmp_path_factory):
    """Flags that name a small dataset for the models of `tests.runs`."""
    from tests.runs import write_corpus

    return f"--data-path {write_corpus(tmp_path_factory.mktemp('corpus'))} --split 8,1,1"


@pytest.fixture
def mock_hub(tmp_path_factory, monkeypatch):
    """A Hub on the loopback, which this process's client asks, with an empty cache."""
    from tests.hub import MockHub

    with MockHub(tmp_path_factory.mktemp("hub")) as hub:
        hub.address.use(monkeypatch)
        yield hub
