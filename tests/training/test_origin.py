"""Where a launch starts, decided from folders that exist only as values."""

from pathlib import Path

import pytest

from megafp8.checkpoint.history import Line
from megafp8.checkpoint.listing import Listing
from megafp8.errors import UserError
from megafp8.formats.detect import Place
from megafp8.training.origin import Places, command_of, decide
from tests.runs import GPT, config

EMPTY = {}


def place(name, steps):
    root = Path("/nowhere", name)
    listing = Listing(Path(name), steps, tracker=str(max(steps)) if steps else None)
    return Place(name, listing, real=root, inside=root.parent)


def decided(flags, **folders):
    settings = config(GPT, "--mock-data", flags)
    names = settings.checkpoint.save, settings.checkpoint.load, settings.checkpoint.pretrained_checkpoint
    places = Places(*(place(name, folders.get(name, EMPTY)) if name else None for name in names))
    return decide(settings.checkpoint, command_of(settings, places), places)


def saved_by(origin, *steps, after=None):
    line = Line(origin.command, after)
    return {step: line.extend(step) for step in steps}


def names(origin):
    return [str(path) for path in origin.paths]


BASE = saved_by(decided("--save base"), 10, 20)


@pytest.mark.parametrize(
    ("start", "first"),
    [
        ("", []),
        ("--load run", []),
        ("--load base", ["base/iter_0000020", "base/iter_0000010"]),
        ("--load base --ckpt-step 10", ["base/iter_0000010"]),
        ("--load base --no-load-optim", ["base/iter_0000020", "base/iter_0000010"]),
        ("--load base --finetune", ["base/iter_0000020"]),
        ("--load run --pretrained-checkpoint base", ["base/iter_0000020"]),
    ],
)
@pytest.mark.parametrize("incidental", ["", "--exit-duration-in-mins 5 --metrics-file other --log-interval 3"])
def test_the_same_command_goes_on_from_its_newest_step(start, first, incidental):
    origin = decided(f"{start} --save run", base=BASE)
    assert names(origin) == first
    again = decided(f"{start} --save run {incidental}", base=BASE, run=saved_by(origin, 30, 40))
    assert names(again) == ["run/iter_0000040", "run/iter_0000030"] and again.resumes and again.goes_on


def test_other_flags_with_ckpt_step_begin_a_new_line_once():
    flags = "--load base --save base --ckpt-step 10 --clip-grad 0.5"
    branch = decided(flags, base=BASE)
    assert names(branch) == ["base/iter_0000010"] and not branch.goes_on and "--clip-grad" in branch.notes[0]
    again = decided(flags, base={10: BASE[10]} | saved_by(branch, 15, after=BASE[10]))
    assert names(again) == ["base/iter_0000015", "base/iter_0000010"] and "--ckpt-step counted" in again.notes[0]


def test_a_step_of_another_line_is_never_fallen_back_on():
    other = saved_by(decided("--save base --lr 1e-4"), 15, after=BASE[10])
    origin = decided("--load base --save base", base={10: BASE[10], 15: other[15], 20: BASE[20]})
    assert names(origin) == ["base/iter_0000020", "base/iter_0000010"]


@pytest.mark.parametrize("start", ["--lr 1e-4", "--load other", "--load base --finetune"])
def test_another_command_is_refused_the_folder_and_told_how_it_differs(start):
    with pytest.raises(UserError, match=f"would overwrite. The command that began them differs in {start.split()[0]}"):
        decided(f"{start} --save base", base=BASE, other=BASE)
