"""Convolutions whose padding is not zeros."""

import dataclasses

from helpers.cases import Conv

WRAP = ("wrap", "wrap")
CASES = {
    "wrap": Conv((3, 19, 21, 32), (3, 3, 32, 40), modes=WRAP),
    "wrap-strided": Conv((2, 16, 18, 24), (4, 3, 24, 16), stride=2, modes=WRAP),
    "wrap-uneven-stride": Conv((2, 15, 17, 16), (3, 3, 16, 16), stride=2, modes=WRAP),
    "wrap-past-the-kernel": Conv((2, 9, 12, 16), (2, 2, 16, 24), 3, ((0, 0), (1, 0)), modes=WRAP),
    "wrap-the-whole-map": Conv((5, 3, 4, 16), (7, 9, 16, 16), modes=WRAP),
    "longitude": Conv((2, 11, 150, 16), (3, 5, 16, 24), rhs_dilation=2, modes=("zeros", "wrap")),
    "reflect": Conv((2, 12, 37, 24), (7, 7, 24, 16), modes=("reflect", "reflect")),
    "reflect-line": Conv((3, 700, 32), (7, 16, 32), rhs_dilation=9, modes=("reflect",)),
    "edge-causal": Conv(
        (2, 3, 9, 10, 16), (3, 3, 3, 16, 32), padding=((2, 0), (1, 1), (1, 1)), modes=("edge",) * 3
    ),
    "edge-past-the-map": Conv(
        (2, 2, 5, 16), (3, 2, 16, 16), 1, ((4, 1), (0, 7)), modes=("edge", "edge")
    ),
    "mixed": Conv(
        (2, 6, 8, 10, 16), (3, 2, 3, 16, 16), (1, 2, 2), modes=("wrap", "edge", "reflect")
    ),
}
NARROW = {
    "rgb": Conv((2, 20, 37, 3), (5, 5, 3, 5), modes=WRAP),
    "groups-of-3": Conv((3, 14, 20, 12), (3, 3, 3, 12), stride=2, modes=("reflect", "wrap")),
    "channels-first": Conv(
        (2, 9, 30, 6), (3, 3, 6, 8), layout=("NCHW", "OIHW", "NCHW"), modes=WRAP
    ),
}


def case_of(name, dtype="bfloat16", **changes):
    return dataclasses.replace(
        (CASES | NARROW)[name], **{"dtype": dtype, "precision": None} | changes
    )


def with_modes(case, number, **changes):
    """One of several ways to give each of its axes a padding that is not zeros, where that fits."""
    ways = ["wrap"] * 3, ["reflect", "edge", "reflect"], ["edge", "zeros", "wrap"]
    axes = zip(case.x[1:-1], case.pads, ways[number % len(ways)][5 - len(case.x) :], strict=True)
    modes = tuple(mode if max(pair) < size else "edge" for size, pair, mode in axes)
    return dataclasses.replace(case, modes=modes, **changes)
