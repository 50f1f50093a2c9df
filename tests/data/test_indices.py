"""The shuffle and the blend, in C++ and in numpy."""

import numpy as np
import pytest

from megafp8.data import blend, indices
from megafp8.data.splits import normalised
from megafp8.errors import UserError


@pytest.fixture(params=["native", "numpy"])
def body(request, monkeypatch):
    monkeypatch.setattr(
        indices, "native", pytest.importorskip("megafp8.data._indices") if request.param == "native" else None
    )


@pytest.mark.parametrize("seed", [1, 2**32 - 1, [1234, 3]])
def test_shuffles_in_a_row_equal_numpys(body, seed):
    bits, oracle = indices.legacy_bits(seed), np.random.RandomState(seed)
    for count in (0, 1, 2, 3, 64, 65, 66, 1024, 1025, 70_001, 5):
        values = np.arange(count, dtype=np.uint32)
        indices.shuffle(values, bits)
        assert (values == oracle.permutation(count)).all()


def reference(weights, count):
    """The rule in Python floats, which round after the product and again after the difference."""
    counts, chosen = [0] * len(weights), []
    for position in range(count):
        behind = [weight * max(position, 1) - given for weight, given in zip(weights, counts, strict=True)]
        member = behind.index(max(behind))
        chosen.append((member, counts[member]))
        counts[member] += 1
    return chosen


@pytest.mark.parametrize("weights", [[0.5, 0.3, 0.2], [1] * 7, [0.1, 0.7, 0.1, 0.1], [3, 0, 1], range(1, 34)])
def test_any_span_follows_the_rule_ties_included(monkeypatch, body, weights):
    monkeypatch.setattr(blend, "_CHUNK", 64)
    monkeypatch.setattr(blend, "_KEPT", 5)
    weights = normalised(list(weights))
    expected = reference(weights, 2000)
    resumed = np.bincount([member for member, _ in expected[:1234]], minlength=len(weights)).tolist()
    subject = blend.Blend(weights, resumed)
    for start, count in [(1234, 50), (1284, 700), (3, 5), (640, 64), (500, 0), (0, 2000)]:
        members, turns = subject.span(start, count)
        assert list(zip(members.tolist(), turns.tolist(), strict=True)) == expected[start : start + count]
    assert len(subject._known) <= 6


def test_a_blend_is_not_walked_to_an_absurd_position():
    with pytest.raises(UserError, match="the limit is 50,000,000,000"):
        blend.Blend([0.5, 0.5]).span(10**14, 1)
    assert blend.Blend([0.5, 0.5], [10**14, 10**14]).counts(2 * 10**14 + 2).tolist() == [10**14 + 1] * 2


def test_the_native_body_refuses_arrays_that_it_would_have_to_copy():
    choose = pytest.importorskip("megafp8.data._indices").choose
    with pytest.raises(TypeError):
        choose(np.ones(2), np.zeros(2, np.int32), 0, np.empty(3, np.int32), np.empty(3, np.int64))
    with pytest.raises(ValueError, match="a turn for each position"):
        choose(np.ones(2), np.zeros(2, np.int64), 0, np.empty(3, np.int32), np.empty(2, np.int64))
