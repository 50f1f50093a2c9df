"""Random lives of one `--save` folder, held against a model that knows nothing of ids or of stretches.

A callback keeps the *trail* of the state: a unique word for each step that made it. One state is an ancestor of
another if its trail is a prefix. Each file is also linked into a vault, so a count of one link means it was deleted.
"""

import contextlib
import itertools
import json
import os
import shutil
import tempfile
import uuid
from dataclasses import dataclass
from pathlib import Path
from unittest.mock import patch

import pytest
from hypothesis import HealthCheck, Phase, settings
from hypothesis import strategies as st
from hypothesis.stateful import RuleBasedStateMachine, initialize, invariant, precondition, rule

import megafp8
from megafp8.checkpoint.folder import TRACKER, saved_steps, step_folder
from megafp8.errors import RunFailed, UserError
from tests.checkpoint.models import flip_byte
from tests.ranks import run_ranks
from tests.runs import config
from tests.training.faults import TINY, injected, nan_gradient

RUN = f"""{TINY} --hidden-size 8 --ffn-hidden-size 8 --num-attention-heads 1 --mock-data --train-iters 1000
    --save-interval 2 --spike-action rollback --max-rollbacks 99"""
SHARD = "rank_00000.safetensors"
PRUNING = ["", "--keep-checkpoints 1", "--keep-checkpoints 3", "--save-retain-interval 4"]


class Killed(BaseException):
    pass


class Witness(megafp8.Callback):
    def __init__(self, steps, dies=False):
        self.trail, self.steps, self.dies = [], steps, dies
        self.start = None  # The step and the trail that the launch began with.
        self.rollbacks = []  # The trails before and after each.

    def on_start(self, run):
        self.start = run.iteration, tuple(self.trail)

    def after_step(self, run):
        self.trail.append(uuid.uuid4().hex[:8])
        self.steps -= 1
        if self.steps <= 0 and self.dies:
            raise Killed
        if self.steps <= 0:
            run.stop()

    def state_dict(self):
        return {"trail": self.trail}

    def load_state_dict(self, state):
        if self.start:
            self.rollbacks.append((tuple(self.trail), tuple(state["trail"])))
        self.trail = list(state["trail"])


def train_watched(flags, witness):
    megafp8.train(config(*flags), megafp8.Extension(name="witness", callbacks=[witness]))
    return witness


@dataclass(frozen=True)
class Command:
    load: str | None = "."  # Within the folder.
    step: int | None = None
    fresh_optimizer: bool = False
    clip: float = 1.0
    pruning: str = ""

    @property
    def only_continues(self):
        return self.load == "." and self.step is None

    def flags(self, root):
        load = () if self.load is None else ("--load", root / self.load)
        step = "" if self.step is None else f"--ckpt-step {self.step}"
        optimizer = "--no-load-optim" if self.fresh_optimizer else ""
        return RUN, "--save", root, *load, step, optimizer, "--clip-grad", self.clip, self.pruning


@dataclass
class Known:
    """What the model knows of a checkpoint."""

    step: int
    trail: tuple
    began: Command  # Its line.
    clip: float
    changed_at: int  # The length of the trail when a launch last branched or changed the training.
    whole: bool = True
    lost: frozenset = frozenset()  # Its files that the test removed.

    @property
    def readable(self):
        return not {"manifest.json", "history.json"} <= self.lost


def leads_to(earlier, later):
    return later[: len(earlier)] == earlier


class Folder(RuleBasedStateMachine):
    def __init__(self):
        super().__init__()
        self.base = Path(tempfile.mkdtemp())
        self.root, self.vault = self.base / "run", self.base / "vault"
        self.vault.mkdir()
        self.known = {}  # By the inode of the checkpoint's first shard.
        self.owners = {}  # For each link in the vault, its checkpoint. None for a user's file.
        self.commands, self.saving_as = [], None

    def teardown(self):
        shutil.rmtree(self.base)

    # What is on the disk.

    def at(self, folder):
        return self.known[(folder / SHARD).stat().st_ino]

    def plain(self):
        return [self.at(step_folder(self.root, step)) for step in saved_steps(self.root)]

    def take_note(self):
        for folder in (step_folder(self.root, step) for step in saved_steps(self.root)):
            if (inode := (folder / SHARD).stat().st_ino) not in self.known:
                progress = json.loads((folder / "manifest.json").read_text())["progress"]
                (state,) = progress["extras"]["callbacks"].values()
                self.known[inode] = Known(progress["iteration"], tuple(state["trail"]), *self.saving_as)
                for file in filter(Path.is_file, folder.iterdir()):
                    self.keep(file, self.known[inode])

    def keep(self, file, owner):
        link = self.vault / f"{len(self.owners)}-{file.name}"
        link.hardlink_to(file)
        self.owners[link] = owner

    def deleted(self):
        return {link for link in self.owners if link.stat().st_nlink == 1}

    @contextlib.contextmanager
    def watched_disk(self, kill_at):
        """Note each checkpoint before anything can happen to it. From call `kill_at` on, the process is as dead."""
        calls = itertools.count(1)

        def watching(real):
            def call(path, *rest, **options):
                if str(path).startswith((f"{self.root}/iter_", f"{self.root}/.unfinished")):
                    self.take_note()
                    if kill_at and next(calls) >= kill_at:
                        raise Killed
                return real(path, *rest, **options)

            return call

        with patch.multiple(os, **{name: watching(getattr(os, name)) for name in ("rename", "replace", "unlink")}):
            yield

    # The model.

    def is_own(self, command):
        readable = [each for each in self.plain() if each.readable]
        return bool(readable) and readable[-1].began == command

    def expected_start(self, command):
        """A checkpoint, "fresh" or "refused"."""
        plain, abandoned = self.plain(), list(self.root.glob("*.abandoned-*"))
        if self.is_own(command) or (command.only_continues and plain):
            tracked = int((self.root / TRACKER).read_text()) if (self.root / TRACKER).exists() else plain[-1].step
            choices = [each for each in plain if each.step <= tracked]
        elif command.step is not None:
            choices = [each for each in plain if each.step == command.step]
        elif command.load not in (None, "."):
            choices = [self.at(self.root / command.load)]
        else:
            return "refused" if plain or abandoned else "fresh"
        return next((each for each in reversed(choices) if each.whole), "refused")

    def launch(self, command, steps=3, dies=False, kill_at=None, spike_after=None, ranks=1):
        self.commands.append(command)
        start, before, own = self.expected_start(command), self.deleted(), self.is_own(command)
        witness = Witness(steps, dies)
        # A scheduler gives each launch another job, and scripts name their logs after it.
        flags = *command.flags(self.root), "--metrics-file", self.base / f"metrics-{len(self.commands)}"
        if start == "refused":
            names = sorted(self.root.glob("iter_*"))
            with pytest.raises(UserError):
                train_watched(flags, witness)
            assert sorted(self.root.glob("iter_*")) == names and self.deleted() == before
            return
        if start == "fresh":
            start = Known(0, (), command, command.clip, changed_at=0)
        readable = [each for each in self.plain() if each.readable]
        inherits = command.only_continues and not command.fresh_optimizer and readable
        drops_state = command.fresh_optimizer and not (own and start.began == command)
        branches = not (own or command.only_continues)
        changed_at = len(start.trail) if start.clip != command.clip or drops_state or branches else start.changed_at
        self.saving_as = readable[-1].began if inherits else command, command.clip, changed_at

        spikes = {} if spike_after is None else {tuple(start.step + spike_after + n for n in (1, 2, 3)): nan_gradient}
        try:
            with self.watched_disk(kill_at), injected(spikes), patch.dict(os.environ, SLURM_JOB_ID=uuid.uuid4().hex):
                witness = (
                    train_watched(flags, witness) if ranks == 1 else run_ranks(2, train_watched, flags, witness)[0]
                )
        except Killed:
            pass
        except RunFailed:
            assert not all(each.whole for each in self.known.values()), "only damage may leave a rollback no way"
        self.take_note()

        assert witness.start in ((start.step, start.trail), None if kill_at else ())
        for left, target in witness.rollbacks:
            assert leads_to(target, left) and len(target) >= changed_at
        tips = [tuple(witness.trail), *(left for left, _ in witness.rollbacks), start.trail]
        for link in self.deleted() - before:
            owner = self.owners[link]
            assert owner, "a user's file was deleted"
            if owner not in self.half_pruned:
                assert command.pruning and any(leads_to(owner.trail, tip) for tip in tips), f"{owner} was deleted"
                assert not ("retain" in command.pruning and owner.step % 4 == 0)
        self.half_pruned = [self.owners[link] for link in self.owners if self.is_being_pruned(link)]
        if not (dies or kill_at or spike_after is not None):
            assert self.plain()[-1].trail == tuple(witness.trail), "a clean stop saves its last step"

    def is_being_pruned(self, link):
        return any(link.samefile(file) for file in self.root.glob("*.pruned-*/*"))

    # What happens to a run.

    @initialize(load=st.sampled_from([".", None]), pruning=st.sampled_from(PRUNING))
    def begin(self, load, pruning):
        self.half_pruned = []
        self.launch(Command(load, pruning=pruning), steps=6)
        self.leave_a_file_in_each_step()

    @rule(steps=st.integers(1, 5))
    def requeue(self, steps):
        self.launch(self.commands[-1], steps)

    @rule(steps=st.integers(1, 5))
    def die_in_a_step(self, steps):
        self.launch(self.commands[-1], steps, dies=True)

    @rule(call=st.integers(1, 12), spike_after=st.none() | st.integers(0, 2))
    def die_while_the_folder_changes(self, call, spike_after):
        self.launch(self.commands[-1], 6, kill_at=call, spike_after=spike_after)

    @rule()
    def let_a_node_join(self):
        self.launch(self.commands[-1], 1, ranks=2)

    @rule(after=st.integers(0, 3))
    def spike(self, after):
        self.launch(self.commands[-1], after + 5, spike_after=after)

    @rule(clip=st.sampled_from([1.0, 0.5]), pruning=st.sampled_from(PRUNING), fresh=st.booleans(), spike=st.booleans())
    def change_flags(self, clip, pruning, fresh, spike):
        command = Command(fresh_optimizer=fresh, clip=clip, pruning=pruning)
        self.launch(command, steps=5, spike_after=0 if spike else None)

    @precondition(lambda self: saved_steps(self.root))
    @rule(pick=st.integers(0, 9), pruning=st.sampled_from(PRUNING), kill_at=st.none() | st.integers(1, 4))
    def branch(self, pick, pruning, kill_at):
        steps = saved_steps(self.root)
        self.launch(Command(step=steps[pick % len(steps)], pruning=pruning), kill_at=kill_at)

    @precondition(lambda self: self.plain() and self.plain()[-1].whole)
    @rule()
    def branch_into_a_spike_and_die(self):
        command = Command(step=saved_steps(self.root)[-1], pruning="--keep-checkpoints 99")
        self.launch(command, steps=4, dies=True, spike_after=0)
        assert self.expected_start(command) != "refused"

    @precondition(lambda self: any(self.root.glob("*.abandoned-*")))
    @rule(pick=st.integers(0, 9), steps=st.integers(1, 3), dies=st.booleans())
    def return_to_an_abandoned_step(self, pick, steps, dies):
        names = [path for path in self.root.glob("*.abandoned-*")]
        names.sort(key=lambda path: list(self.known.values()).index(self.at(path)))  # The names are random.
        self.launch(Command(names[pick % len(names)].name, pruning=self.commands[-1].pruning), steps, dies)

    @rule(pick=st.integers(0, 99))
    def launch_an_old_command(self, pick):
        self.launch(self.commands[pick % len(self.commands)])

    @precondition(lambda self: len(saved_steps(self.root)) > 1)
    @rule(back=st.integers(1, 2), name=st.sampled_from([SHARD, "manifest.json", "history.json"]))
    def damage(self, back, name):
        folder = step_folder(self.root, saved_steps(self.root)[-back])
        known = self.at(folder)
        if name != SHARD:
            (folder / name).unlink(missing_ok=True)
            known.lost |= {name}
        elif known.whole:
            flip_byte(folder / name, -5)
        known.whole &= name == "history.json"

    @rule()
    def leave_a_file_in_each_step(self):
        for step in saved_steps(self.root):
            file = step_folder(self.root, step) / f"notes-{len(self.owners)}.txt"
            file.write_text("mine")
            self.keep(file, owner=None)

    @invariant()
    def plain_names_hold_one_line(self):
        trails = [each.trail for each in self.plain() if each.readable]
        assert all(leads_to(earlier, later) for earlier, later in itertools.pairwise(trails))


Folder.TestCase.settings = settings(
    max_examples=int(os.environ.get("MEGAFP8_LIVES", "12")),
    stateful_step_count=14,
    derandomize=True,
    deadline=None,
    database=None,
    phases=[Phase.generate],
    suppress_health_check=list(HealthCheck),
)
TestFolder = pytest.mark.slow(Folder.TestCase)
