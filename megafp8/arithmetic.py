"""Whole-number arithmetic for sizes that must be aligned."""


def ceil_div(count: int, divisor: int) -> int:
    return (count + divisor - 1) // divisor


def round_up(count: int, multiple: int) -> int:
    return (count + multiple - 1) // multiple * multiple
