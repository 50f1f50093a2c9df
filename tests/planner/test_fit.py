"""The check before a run on a GPU, and the report when it runs out of memory. The card is a stand-in."""

import os
from types import SimpleNamespace

import pytest
import torch

import megafp8.cli
import megafp8.training.run
from megafp8.console import size_text
from megafp8.errors import RunFailed, UserError
from megafp8.parallel.launch import CONNECTIONS, connected, restore_connections
from megafp8.planner import fit
from megafp8.planner.fit import Tuning, explained_if_out_of_memory
from megafp8.training.logs.summary import summary
from megafp8.training.run import build_run
from megafp8.training.start import find_origin
from tests.planner.plans import SMALL, needed, planned, settled
from tests.ranks import run_ranks
from tests.runs import LLAMA, config, words

OUT_OF_MEMORY = "CUDA out of memory. Tried to allocate 2.00 GiB."


@pytest.fixture
def card(monkeypatch):
    properties = SimpleNamespace(name="NVIDIA H100 PCIe", total_memory=80 << 30, major=9, minor=0)
    monkeypatch.setattr(torch.cuda, "current_device", lambda: 0)
    monkeypatch.setattr(torch.cuda, "get_device_properties", lambda index: properties)
    return properties


def test_a_run_is_warned_only_if_it_will_not_fit(card, capsys):
    card.total_memory = needed(planned(SMALL))
    fit.tuned_for_card(settled(SMALL))
    assert capsys.readouterr().err == ""
    card.total_memory -= 1
    fit.tuned_for_card(settled(SMALL))
    warning = capsys.readouterr().err
    assert "probably run out" in warning and "optimizer state" in warning and "  - add --" in warning


@pytest.mark.slow
def test_a_run_caches_what_fits_its_card_and_is_told_of_faster_flags(card):
    flags = SMALL, "--fp8-format hybrid --hidden-size 4096 --global-batch-size 8"
    card.total_memory = needed(planned(*flags, "--fp8-weight-cache --fp8-weight-cache-layers 3"))
    assert fit.tuned_for_card(settled(*flags, "--fp8-weight-cache")).cached_layers == 3
    assert "faster, and it still fits: add --fp8-weight-cache" in fit.tuned_for_card(settled(*flags)).notes[0]
    assert "slower than BF16" in fit.tuned_for_card(settled(*flags, "--hidden-size 256 --seq-length 64")).notes[-1]


def summary_and_cached_layers(*flags):
    """Only rank 0 has looked at the card."""
    tuning = Tuning(1, ("a note",)) if torch.distributed.get_rank() == 0 else Tuning(None)
    settings, device = config(*flags), torch.device("cpu")
    megafp8.training.run.tuned_for_card = lambda config: tuning
    with connected(settings.parallel, device) as control:
        run = build_run(settings, find_origin(settings, control), device, control)
    return summary(run), run.engine.model.fp8.cached_layers


def test_every_rank_takes_what_rank_0_settled_and_the_summary_shows_it(corpus):
    for text, cached in run_ranks(2, summary_and_cached_layers, LLAMA, corpus, "--fp8-format e4m3 --fp8-weight-cache"):
        assert cached == [0] and "cached in up to 1 layers" in text and "note       a note" in text


@pytest.mark.parametrize(("started", "left"), [(False, None), (True, "1")])
def test_megatrons_single_work_queue_is_undone_or_named(monkeypatch, started, left):
    monkeypatch.setattr(torch.cuda, "is_initialized", lambda: started)
    monkeypatch.setenv(CONNECTIONS, "32")
    assert restore_connections() is None and os.environ[CONNECTIONS] == "32"
    monkeypatch.setenv(CONNECTIONS, "1")
    assert f"{CONNECTIONS}=1" in restore_connections() and os.environ.get(CONNECTIONS) == left


def test_a_run_on_the_cpu_is_left_alone(capsys):
    on_cpu = settled(SMALL, "--device cpu")
    with pytest.raises(torch.OutOfMemoryError), explained_if_out_of_memory(on_cpu):
        fit.tuned_for_card(on_cpu)
        raise torch.OutOfMemoryError(OUT_OF_MEMORY)
    assert capsys.readouterr().err == ""


@pytest.mark.parametrize("foreseen", [True, False])
def test_any_rank_explains_running_out_of_memory(card, capsys, monkeypatch, foreseen):
    flags = SMALL, "--micro-batch-size 8"
    card.total_memory = needed(planned(*flags)) - foreseen
    monkeypatch.setattr(fit, "dist", SimpleNamespace(is_initialized=lambda: True, get_rank=lambda: 3))
    with pytest.raises(RunFailed, match="Rank 3 ran out"), explained_if_out_of_memory(settled(*flags)):
        fit.tuned_for_card(settled(*flags))
        assert capsys.readouterr().err == ""  # The warning is rank 0's to give.
        raise torch.OutOfMemoryError(OUT_OF_MEMORY)
    report = capsys.readouterr().err
    assert OUT_OF_MEMORY in report and "activations" in report and "  - add --" in report
    assert ("nvidia-smi" in report) != foreseen


def test_pretrain_checks_before_it_allocates_and_ends_without_a_traceback(card, corpus, capsys, monkeypatch):
    def allocate(*arguments):
        assert "probably run out" in capsys.readouterr().err
        assert CONNECTIONS not in os.environ and any(CONNECTIONS in note for note in arguments[0].notes)
        raise torch.OutOfMemoryError(OUT_OF_MEMORY)

    card.total_memory = 10**9
    monkeypatch.setenv(CONNECTIONS, "1")
    monkeypatch.setattr(torch.cuda, "is_initialized", lambda: False)
    monkeypatch.setattr(fit, "advice", lambda config, parts: [])
    monkeypatch.setattr("megafp8.training.job.pick_device", lambda choice: torch.device("cuda", 0))
    monkeypatch.setattr(megafp8.training.run, "make_runtime", allocate)
    with pytest.raises(SystemExit) as stop:
        megafp8.cli.main(words("pretrain", LLAMA, corpus, "--device cuda"))
    report = capsys.readouterr().err
    assert stop.value.code == 1 and "The plan for this run" in report and "error: Rank 0 ran out" in report
    with pytest.raises(torch.OutOfMemoryError, match="Rank 0 ran out"):  # A program catches it as PyTorch's own.
        monkeypatch.setenv(CONNECTIONS, "1")
        megafp8.train(config(LLAMA, corpus, "--device cuda"))
    assert "The plan for this run" in capsys.readouterr().err


def test_advice_that_fails_does_not_stop_the_run(card, monkeypatch):
    monkeypatch.setattr(fit, "faster_ways", lambda *_: 1 / 0)
    assert "no advice for this run: ZeroDivisionError" in fit.tuned_for_card(settled(SMALL)).notes[0]


def test_nor_does_it_swallow_the_warning(card, monkeypatch, capsys):
    card.total_memory = 10**9
    monkeypatch.setattr(fit, "advice", lambda *_: 1 / 0)
    fit.tuned_for_card(settled(SMALL))
    assert "probably run out" in capsys.readouterr().err


def test_a_plan_that_fails_stops_no_run_and_hides_no_lack_of_memory(card, monkeypatch, capsys):
    with pytest.raises(UserError, match="--freeze"):
        fit.tuned_for_card(settled(SMALL, "--freeze nothing"))
    monkeypatch.setattr(fit, "plan_with_cache_fitted", lambda *_: 1 / 0)
    for cache, layers in ("", None), ("--fp8-weight-cache", 0), ("--fp8-weight-cache --fp8-weight-cache-layers 2", 2):
        tuning = fit.tuned_for_card(settled(SMALL, "--fp8-format e4m3", cache))
        assert tuning.cached_layers == layers and "memory was not checked" in tuning.notes[0]
    with pytest.raises(RunFailed, match="Rank 0 ran out"), explained_if_out_of_memory(settled(SMALL)):
        raise torch.OutOfMemoryError(OUT_OF_MEMORY)
    assert OUT_OF_MEMORY in capsys.readouterr().err


@pytest.mark.parametrize("flags", ["", "--skip-train --eval-iters 1"])
def test_a_host_too_small_for_what_is_offloaded_is_refused_before_anything_is_allocated(
    card, corpus, flags, monkeypatch
):
    monkeypatch.setattr("megafp8.planner.host.node_bytes", lambda: 100_000)
    monkeypatch.setattr("megafp8.training.job.pick_device", lambda choice: torch.device("cuda", 0))
    monkeypatch.setattr(megafp8.training.run, "make_runtime", lambda *_: pytest.fail("it went on"))
    monkeypatch.setattr(fit, "faster_ways", lambda *_: [])
    state = size_text(planned(LLAMA, corpus)["optimizer_bytes"])
    with pytest.raises(ValueError, match=f"would hold {state} for offloading, over the limit of 90% of its 100.0 kB"):
        megafp8.train(config(LLAMA, corpus, "--device cuda --optimizer-cpu-offload", flags))
