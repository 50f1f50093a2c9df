"""What happened in a run, reduced as it is read to what a page can show."""

from collections import Counter, deque
from dataclasses import dataclass

MOST_LISTED = 200
MOST_MARKS = 8192
MOST_REASON_CHARS = 2000
MARKED = ("save", "skip", "warning", "resume", "stop", "change", "rollback")  # The later are drawn on top.
_STEPS_A_BLOCK = 4096


@dataclass
class Event:
    name: str
    first: int  # Like events at consecutive steps are joined.
    last: int
    reason: str  # The first one's.


class Events:
    def __init__(self) -> None:
        self.notable: deque[Event] = deque(maxlen=MOST_LISTED)  # The latest, without periodic saves and changes.
        self.changes: deque[Event] = deque(maxlen=MOST_LISTED)  # The latest changes of flags, one event for each.
        self.counts: Counter[str] = Counter()  # Of all that were "notable", a "change" or a "rollback".
        self._latest: Event | None = None
        self._marks: dict[tuple[str, float], Event] = {}  # By name and stretch of steps.
        self._steps_a_mark = 1
        self._skipped: dict[int, int] = {}  # By block of steps, a bit for each.

    @property
    def marks(self) -> list[Event]:
        """Of each name, those that a chart can tell apart."""
        return list(self._marks.values())

    @property
    def skipped_steps(self) -> int:
        """A step that was skipped again after a rollback counts once."""
        return sum(bits.bit_count() for bits in self._skipped.values())

    def add(self, name: str, step: int, reason: str) -> None:
        if name == "skip":
            block, offset = divmod(int(step), _STEPS_A_BLOCK)
            self._skipped[block] = self._skipped.get(block, 0) | 1 << offset
        latest = self._latest
        if latest and latest.name == name and latest.last == step - 1 and _gist(latest.reason) == _gist(reason):
            latest.last = step
            return
        self._latest = event = Event(name[:MOST_REASON_CHARS], first=step, last=step, reason=reason[:MOST_REASON_CHARS])
        if (name, reason) != ("save", "--save-interval"):
            self.notable.append(event)
            self.counts["notable"] += 1
        if name == "rollback":
            self.counts["rollback"] += 1
        if name in MARKED:
            self._mark(event)

    def add_changes(self, step: int, changes: list[str]) -> None:
        """They have a list of their own, so that a flood of warnings does not push them off the page."""
        self.changes.extend(Event("change", step, step, reason=change[:MOST_REASON_CHARS]) for change in changes)
        self.counts["change"] += len(changes)
        self._mark(Event("change", first=step, last=step, reason="; ".join(changes)[:MOST_REASON_CHARS]))

    def _mark(self, event: Event) -> None:
        """When the marks get too many, each comes to stand for twice the steps."""
        self._place(event)
        while len(self._marks) > MOST_MARKS:
            marks = self.marks
            self._marks = {}
            self._steps_a_mark *= 2
            for mark in marks:
                self._place(mark)

    def _place(self, event: Event) -> None:
        """Of two in one place, the one that reaches further stays."""
        place = event.name, event.first // self._steps_a_mark
        if place not in self._marks or self._marks[place].last <= event.last:
            self._marks[place] = event


def _gist(reason: str) -> str:
    """A reason without its figures, which follow a comma or a bracket."""
    return reason.partition(",")[0].partition("(")[0]
