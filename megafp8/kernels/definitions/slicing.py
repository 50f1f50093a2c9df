"""Cut work into pieces whose FP32 temporaries stay small."""

from collections.abc import Iterator

SLICE_ELEMENTS = 1 << 21


def row_slices(rows: int, columns: int, multiple: int = 1, elements: int | None = None) -> Iterator[slice]:
    """Cover `rows` with slices that each start at a multiple of `multiple`."""
    step = max(1, (elements or SLICE_ELEMENTS) // max(1, columns * multiple)) * multiple
    return (slice(start, min(rows, start + step)) for start in range(0, rows, step))
