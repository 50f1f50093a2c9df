"""A few random combinations pass, the 300 hold every pair of features, and planted faults are found."""

import contextlib
import functools
import itertools

import pytest
import torch.distributed as dist

from benchmarks.combinations import __main__ as command
from benchmarks.combinations.crew import Crew
from benchmarks.combinations.draw import combinations, pairs, refusals
from benchmarks.combinations.features import AXES, REFUSED, SIZES
from benchmarks.combinations.runs import Data
from benchmarks.combinations.trial import tried
from megafp8.checkpoint import restore
from megafp8.formats.huggingface import export_config
from megafp8.model.dropout import Dropout

pytestmark = pytest.mark.slow

NEEDS = {feature.name: feature.needs for axis in AXES for feature in axis.features}
NEEDS |= dict.fromkeys(SIZES, ()) | {"EP": ("experts",), "ETP": ("experts",)}


@functools.cache
def drawn():
    return list(itertools.islice(combinations(seed=0), 300))


def first_with(*features, without=()):
    on_two = (each for each in drawn() if each.first.layout.ranks == 2 and not refusals(each.features))
    alike = (each for each in on_two if not each.why_not_as_one_process(each.first.layout))
    return next(each for each in alike if {*features} <= each.features and each.features.isdisjoint(without))


@pytest.fixture(scope="module")
def data(tmp_path_factory):
    return Data.written(tmp_path_factory.mktemp("combinations"))


def with_needs(feature):
    return {feature}.union(*map(with_needs, NEEDS[feature]))


def can_train_together(pair):
    features = with_needs(pair[0]) | with_needs(pair[1])
    rivals = any(sum(feature.name in features for feature in axis.features) > 1 for axis in AXES)
    return not (rivals or refusals(features))


def test_every_pair_of_features_is_trained_or_refused_among_the_300():
    trained = [each for each in drawn() if not refusals(each.features)]
    covered = set().union(*(pairs(each.features) for each in trained))
    assert covered == set(filter(can_train_together, pairs(NEEDS)))
    assert {names for each in drawn() for names in refusals(each.features)} == set(REFUSED)
    assert len(trained) > 280


def test_a_combination_depends_on_its_seed_and_number_alone():
    assert list(itertools.islice(combinations(seed=0), 3)) == drawn()[:3]
    assert next(combinations(seed=1)) != drawn()[0]


def test_a_sample_passes_and_each_refusal_names_its_pair(capsys):
    sample = first_with("EP", "FP8"), first_with("SP", "Llama", "GQA", without=["experts", "own layers", "biases"])
    refused = [each for each in drawn() if refusals(each.features)][: len(REFUSED)]
    status = command.main(["--only", *(str(each.number) for each in (*sample, *refused))])
    printed = capsys.readouterr().out
    assert status == 0 and f"2 run, {len(REFUSED)} refused, 0 failed" in printed, printed
    assert ": 0 made" not in printed


def forget_the_scale_of_dropout_on_several_ranks():
    backward = Dropout.backward
    Dropout.backward = lambda self, *given: backward(self, *given) * (1 - self.rate * (dist.get_world_size() > 1))


def test_a_wrong_scale_under_a_layout_is_found(data):
    checks = ["against one process, in FP32", "against one process, in its own types"]
    combination = first_with("hidden dropout", "clipping", "BF16", without=["experts", "FP8"])
    with contextlib.closing(Crew(forget_the_scale_of_dropout_on_several_ranks)) as crew:
        assert {check for check, _ in tried(combination, crew, data, checks).problems} == set(checks)


def forget_the_amaxes():
    restore_history = restore.restore_history
    restore.restore_history = lambda history, checkpoint: restore_history(history, None)


def test_state_that_is_not_restored_and_a_setting_that_is_not_exported_are_found(data, monkeypatch):
    monkeypatch.setattr(export_config, "_rope_scaling", lambda model: None)
    checks = ["resumed exactly", "exported to Hugging Face"]
    unexportable = ["experts", "own layers", "own activation", "biases", "QK norm"]
    with contextlib.closing(Crew(forget_the_amaxes)) as crew:
        outcome = tried(first_with("delayed", "Llama", "YaRN", without=unexportable), crew, data, checks)
    assert {check for check, _ in outcome.problems} == set(checks)
    assert not any("Traceback" in problem for _, problem in outcome.problems)
