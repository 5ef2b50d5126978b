import dataclasses

from helpers.cases import Conv

CASES = {
    "groups-of-3": Conv((3, 19, 21, 12), (3, 3, 3, 12)),
    "groups-of-20-to-40": Conv((2, 17, 18, 80), (4, 4, 20, 160), stride=2),
    "groups-of-6-3d": Conv((2, 7, 8, 9, 48), (3, 3, 3, 6, 96), stride=2),
    "groups-of-4-long": Conv((3, 700, 64), (41, 4, 256), stride=4),
    "stride-3": Conv((5, 11, 11, 100), (3, 3, 20, 200), stride=3),
    "stride-and-dilation": Conv((2, 20, 23, 10), (3, 2, 5, 14), stride=(2, 3), rhs_dilation=(3, 2)),
    "dilated-past-the-map": Conv((2, 8, 8, 136), (9, 9, 68, 58), rhs_dilation=3),
    "dilated-3d": Conv((2, 10, 9, 11, 12), (3, 3, 3, 6, 24), rhs_dilation=3),
    "transposed-groups": Conv(
        (2, 7, 9, 24), (8, 8, 12, 10), lhs_dilation=4, padding=((5, 5), (7, 2))
    ),
    "padding-past-the-window": Conv((2, 6, 5, 4), (2, 2, 2, 6), padding=((4, 0), (3, 3))),
    "many-slices": Conv((2, 40, 1030), (3, 515, 38)),
    "few-rows": Conv((2, 30, 512), (21, 512, 21), stride=4),
    "image-filter": Conv((2, 50, 90, 1), (30, 30, 1, 1), padding="VALID"),
    "video": Conv((2, 5, 20, 37, 3), (2, 3, 3, 3, 3), padding="VALID"),
    "long-filter": Conv((2, 7000, 1), (5001, 1, 2)),
    "stem": Conv((2, 37, 40, 3), (7, 7, 3, 64), stride=2),
    "rgb-out": Conv((2, 18, 23, 128), (3, 3, 128, 3)),
    "odd-channels": Conv((2, 13, 9, 13), (2, 4, 13, 21)),
    "stride-past-the-kernel": Conv((2, 11, 12, 24), (1, 2, 24, 8), stride=(2, 3)),
    "3d-strided": Conv((1, 8, 7, 9, 8), (3, 3, 3, 8, 16), stride=2),
    "groups-of-2": Conv((2, 12, 13, 22), (3, 3, 2, 22)),
    "groups-of-4": Conv((2, 14, 14, 128), (3, 3, 4, 128)),
    "groups-of-8-strided": Conv((2, 15, 14, 72), (3, 3, 8, 72), stride=2),
    "groups-of-24-to-8": Conv((2, 9, 8, 72), (3, 3, 24, 24)),
    "one-row-spans-the-map": Conv((5, 9, 14, 2), (7, 25, 1, 2), padding=((3, 3), (9, 13))),
    "stride-33": Conv((2, 700, 6), (40, 3, 4), stride=33),
}
# With channels first, their 16-bit lines are whole words, and move in pairs of positions.
EVEN_LINES = {
    "odd-padding": Conv((2, 9, 44, 16), (3, 3, 16, 24)),
    "many-tiles": Conv((2, 1202, 40), (5, 10, 48)),
    "strided": Conv((3, 12, 28, 8), (4, 4, 8, 20), stride=2),
    "odd-cells": Conv((2, 6, 36, 12), (3, 5, 12, 6), stride=3, padding=((1, 1), (1, 2))),
    "thin-groups": Conv((3, 10, 42, 12), (5, 3, 3, 12)),
    "depthwise": Conv((3, 14, 14, 6), (3, 3, 1, 6)),
    "dilated": Conv((2, 6, 8, 20, 4), (3, 3, 3, 4, 8), rhs_dilation=3),
}


def channels_first(case):
    spatial = "DHW"[5 - len(case.x) :]
    return dataclasses.replace(case, layout=(f"NC{spatial}", f"OI{spatial}", f"NC{spatial}"))


def case_of(name, dtype="bfloat16", **changes):
    return dataclasses.replace(
        (EVEN_LINES | CASES)[name], **{"dtype": dtype, "precision": None} | changes
    )
