"""Take the optimizer's state through the device a portion at a time, if some of it lives on the host.

While one portion is updated, the next is on its way to the device and the last is on its way back.
"""

from collections.abc import Callable, Sequence

from torch import Tensor

from megafp8.optim.bucket import Bucket, Flat
from megafp8.optim.offsets import Run, cut, relative
from megafp8.optim.rule import Segment
from megafp8.parallel import HostLink, Pending

PORTION = 1 << 25  # Elements. Three such portions of FP32 state take 1.6 GB.
Written = Callable[[Flat], list[Tensor]]


class Portion:
    """A stretch of a bucket's held elements, in those tensors that a pass takes. It changes the `written` ones."""

    def __init__(self, bucket: Bucket, taken: Flat, written: Written, span: slice, link: HostLink) -> None:
        self.bucket = bucket
        self.ends_bucket = span.stop == bucket.offsets.held.stop
        self.runs = list(bucket.offsets.runs(span))
        self._span, self._link, self._written = span, link, written
        self._home = taken.part(bucket.offsets.in_held(span))
        self._fixed = None if _uses_host(taken, link) else self._segments(self._home)
        self._borrowed: Flat | None = None
        self._arrivals: list[Pending] = []

    def fetch(self) -> None:
        def borrowed(home: Tensor) -> Tensor:
            self._arrivals.append(self._link.borrow(home, "update"))
            return self._arrivals[-1].buffer

        if self._fixed is None:
            self._borrowed = self._home.map(borrowed)

    def segments(self) -> list[Segment]:
        """On the device, one for each run."""
        while self._arrivals:
            self._arrivals.pop().wait()
        return self._segments(self._borrowed) if self._borrowed else self._fixed or []

    def store(self) -> list[Pending]:
        borrowed, self._borrowed = self._borrowed, None
        pairs = zip(self._written(borrowed), self._written(self._home), strict=True) if borrowed else ()
        return [self._link.give_back(copy, home, "update") for copy, home in pairs]

    def _segments(self, flat: Flat) -> list[Segment]:
        return [flat.segment(run, relative(run.span, self._span)) for run in self.runs]


def portions_of(bucket: Bucket, taken: Flat, link: HostLink, written: Written = Flat.updated) -> list[Portion]:
    """`taken` is `bucket.held`, less the tensors that the pass has no use for."""
    held = bucket.offsets.held
    spans = cut(held, PORTION) if _uses_host(taken, link) else [held]
    return [Portion(bucket, taken, written, span, link) for span in spans]


def visit_each(
    portions: Sequence[Portion],
    visit: Callable[[Portion], None],
    after_bucket: Callable[[Bucket], Pending | None] = lambda bucket: None,
) -> None:
    """Have each portion on the device for its visit. `after_bucket` may start one more copy to the host."""
    leaving: list[Pending] = []
    for portion in portions[:1]:
        portion.fetch()
    for index, portion in enumerate(portions):
        for following in portions[index + 1 : index + 2]:
            following.fetch()
        visit(portion)
        earlier, leaving = leaving, portion.store()
        if portion.ends_bucket:
            leaving += filter(None, [after_bucket(portion.bucket)])
        _wait_for(earlier)
    _wait_for(leaving)


def update_each(portions: Sequence[Portion], update: Callable[[Segment], None]) -> None:
    """Step every segment, and refresh each bucket's weights while its new ones are on the device."""
    changed: list[tuple[Run, Tensor]] = []

    def refresh(bucket: Bucket) -> Pending | None:
        copy = bucket.weights.refresh(changed)
        changed.clear()
        return copy

    visit_each(portions, lambda portion: changed.extend(_updated(portion, update)), refresh)


def _updated(portion: Portion, update: Callable[[Segment], None]) -> list[tuple[Run, Tensor]]:
    """Returns the new weights if they must be cast, which takes the amax of a whole parameter's."""
    portion.bucket.weights.wait()
    segments = portion.segments()
    for segment in segments:
        update(segment)
    if not portion.bucket.storage.fp8_weights:
        return []
    return [(run, segment.weights) for run, segment in zip(portion.runs, segments, strict=True)]


def _wait_for(copies: list[Pending]) -> None:
    while copies:
        copies.pop().wait()


def _uses_host(flat: Flat, link: HostLink) -> bool:
    return any(map(link.holds, [flat.grads, *flat.updated()]))
