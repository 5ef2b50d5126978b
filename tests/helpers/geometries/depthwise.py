from helpers.cases import Conv


def depthwise(x, kernel, **keywords):
    return Conv(x, (*kernel, 1, x[-1]), **keywords)


SCALAR = {
    "3x3": depthwise((3, 19, 21, 48), (3, 3)),
    "3x3-many-slabs": depthwise((2, 5, 8, 600), (3, 3), padding=((0, 2), (2, 0))),
    "5x5-22-channels": depthwise((2, 9, 16, 22), (5, 5)),
    "7x7-lopsided": depthwise((3, 16, 17, 26), (7, 7), padding=((6, 1), (0, 4))),
    "54-channels": depthwise((1, 9, 10, 54), (3, 3), padding="VALID"),
    "stride-2": depthwise((2, 16, 19, 32), (3, 3), stride=2),
    "stride-2-unpadded": depthwise((3, 12, 14, 22), (3, 3), stride=2, padding="VALID"),
    "stride-2-5x5": depthwise((2, 15, 14, 24), (5, 5), stride=2, padding=((2, 2), (2, 2))),
    "causal": depthwise((2, 300, 72), (4,), padding=((3, 0),)),
    "3-taps": depthwise((3, 37, 20), (3,)),
    "5-taps": depthwise((2, 77, 28), (5,)),
    "dilated-line": depthwise((2, 144, 18), (5,), rhs_dilation=8),
    "dilated-causal": depthwise((3, 60, 20), (3,), rhs_dilation=3, padding=((6, 0),)),
    "31-taps": depthwise((2, 150, 18), (31,)),
    "3d": depthwise((2, 5, 9, 10, 22), (3, 3, 3)),
    "even-non-square": depthwise((2, 12, 17, 16), (2, 6)),
    "column": depthwise((2, 23, 9, 16), (11, 1)),
    "dilated": depthwise((3, 14, 20, 16), (3, 3), rhs_dilation=(2, 3)),
    "dilated-lopsided": depthwise(
        (3, 14, 23, 18), (4, 4), rhs_dilation=3, padding=((9, 1), (0, 7))
    ),
    "dilated-3d": depthwise((2, 4, 9, 10, 16), (3, 3, 3), rhs_dilation=(1, 2, 2)),
    "dilated-1d": depthwise((2, 201, 16), (5,), rhs_dilation=32),
    "stride-2-4x4": depthwise((2, 15, 18, 16), (4, 4), stride=2),
    "stride-3-past-the-kernel": depthwise((2, 14, 16, 16), (2, 2), stride=3),
    "pointwise": depthwise((3, 9, 17, 20), (1, 1)),
    "pointwise-strided": depthwise((3, 9, 17, 20), (1, 1), stride=2),
    "row": depthwise((2, 6, 23, 18), (1, 11)),
    "row-of-3": depthwise((2, 6, 23, 18), (1, 3), rhs_dilation=(1, 2)),
    "one-plane-of-one-row": depthwise((2, 1, 1, 20, 16), (3, 1, 3)),
    "strided-line": depthwise((3, 101, 20), (15,), stride=2),
    "strided-causal-line": depthwise((2, 150, 16), (8,), stride=4, padding=((7, 0),)),
    "one-row": depthwise((2, 1, 50, 16), (1, 4)),
    "strided-row": depthwise((2, 1, 26, 16), (1, 9), stride=3),
    "line-past-its-kernel": depthwise((2, 77, 16), (2,), stride=3, padding="VALID"),
}
TENSOR = {
    "5x5": depthwise((2, 13, 10, 40), (5, 5)),
    "7x7-small-map": depthwise((5, 7, 7, 24), (7, 7)),
    "7x7-several-slabs": depthwise((3, 11, 19, 72), (7, 7), padding=((1, 5), (6, 2))),
    "5x8": depthwise((2, 6, 21, 16), (5, 8)),
    "line-of-31": depthwise((3, 150, 40), (31,)),
    "causal-line-of-12": depthwise((2, 701, 16), (12,), padding=((11, 0),)),
    "padded-line-of-32": depthwise((5, 19, 24), (32,), padding=((31, 31),)),
}
IMPLICIT_GEMM = {
    "too-many-taps": depthwise((2, 12, 17, 16), (11, 12)),
    "three-channels": depthwise((2, 11, 12, 3), (3, 3)),
    "odd-channels-tall": depthwise((40, 61, 45, 17), (3, 2)),
    "stride-past-the-kernel": depthwise((2, 11, 23, 8), (2, 3), stride=(3, 5)),
    "dilated-past-the-map": depthwise((2, 4, 20, 16), (3, 3), rhs_dilation=(5, 3)),
    "strided-and-dilated": depthwise((2, 50, 8), (4,), stride=4, rhs_dilation=6),
    "128-taps": depthwise((1, 200, 8), (128,)),
    "3d-strided": depthwise((1, 8, 7, 9, 8), (5, 3, 3), stride=(2, 1, 2)),
    "planar": depthwise(
        (3, 9, 70, 5), (3, 4), stride=(2, 1), rhs_dilation=(1, 2), layout=("NCHW", "OIHW", "NCHW")
    ),
    "channels-first": depthwise(
        (3, 10, 13, 20), (3, 3), stride=(1, 2), layout=("NCHW", "OIHW", "NCHW")
    ),
}
ONLY_IMPLICIT_GEMM = {
    "multiplier": Conv((2, 9, 9, 6), (3, 3, 1, 18)),
    "9x9": depthwise((2, 12, 17, 40), (9, 9)),
    "two-channels": depthwise((2, 19, 33, 2), (3, 3)),
}
LARGE = {
    "larger-than-the-map": depthwise((2, 9, 14, 16), (13, 31)),
    "large-over-several-tiles": depthwise((2, 37, 41, 8), (14, 19)),
    "large-unpadded": depthwise((3, 34, 33, 16), (32, 32), padding=((0, 1), (2, 0))),
}
FIRST = ("NCHW", "OIHW", "NCHW")
PLANAR = {
    "planar-3x3": depthwise((3, 70, 37, 5), (3, 3), layout=FIRST),
    "planar-5x5": depthwise((2, 9, 7, 6), (5, 5), layout=FIRST, padding=((0, 4), (3, 2))),
}
ENGINES = {
    "depthwise-scalar": SCALAR,
    "depthwise-tensor": TENSOR,
    "implicit-gemm": IMPLICIT_GEMM | ONLY_IMPLICIT_GEMM | LARGE | PLANAR,
}
# Their passes may run on different kernels.
MIXED = {
    "5x5x5": depthwise((2, 6, 7, 10, 16), (5, 5, 5)),
    "transposed": depthwise((2, 7, 9, 16), (4, 4), lhs_dilation=2, padding=((2, 2),) * 2),
    "transposed-line": depthwise((2, 37, 16), (12,), lhs_dilation=2, padding=((6, 6),)),
    "planar-3d": depthwise((2, 4, 5, 3, 2), (2, 3, 5), layout=("NCDHW", "OIDHW", "NCDHW")),
    "transposed-3x3": depthwise((2, 7, 9, 16), (3, 3), lhs_dilation=2, padding=((1, 2),) * 2),
}
CASES = SCALAR | TENSOR | IMPLICIT_GEMM | ONLY_IMPLICIT_GEMM | LARGE | PLANAR | MIXED
