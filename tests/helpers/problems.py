"""Seeded random cases of each op, drawn so that every kernel gets its share."""

import dataclasses
import math

import numpy as np

from helpers.cases import Conv, Forked, Norm, Pool
from helpers.gathered import Joined, Repeated
from helpers.programmed import STEPS, Programmed
from helpers.support import ACTIVATIONS, DTYPES, subsets


def draw_conv(rng):
    pick = lambda options: options[rng.integers(len(options))]
    rank = pick([1, 1, 2, 2, 2, 3])
    each = lambda options: tuple(pick(options) for _ in range(rank))
    groups, inputs, outputs = pick(
        [(1, 3, 5), (1, 8, 8), (1, 1, 4), (2, 4, 3), (3, 2, 1), (5, 1, 1), (16, 1, 1), (4, 1, 2)]
    )
    spatial = "DHW"[-rank:]
    shuffled = lambda letters: "".join(rng.permutation(list(letters + spatial)))
    explicit = tuple(zip(each(range(-2, 5)), each(range(-2, 5)), strict=True))
    lhs_dilation = pick([1, 1, each([1, 2, 3])])
    dtype = pick(DTYPES)
    return Conv(
        (pick([1, 2, 3]), *each(range(1, 13)), groups * inputs),
        (*each([1, 2, 3, 3, 4, 5]), inputs, groups * outputs),
        stride=pick([1, each([1, 2, 2, 3, 4])]),
        padding=pick(["SAME", "VALID", "SAME_LOWER", explicit]) if lhs_dilation == 1 else explicit,
        lhs_dilation=lhs_dilation,
        rhs_dilation=pick([1, 1, each([1, 2, 3])]),
        layout=pick(
            [
                None,
                (f"NC{spatial}", f"OI{spatial}", f"NC{spatial}"),
                (shuffled("NC"), shuffled("IO"), shuffled("NC")),
            ]
        ),
        dtype=dtype,
        bias=pick([None, dtype, "float32"]),
        activation=pick([None, None, *ACTIVATIONS]),
    )


def draw_norm(rng):
    pick = lambda options: options[rng.integers(len(options))]
    groups = pick([1, 2, 3, 8, 32])
    spatial = [pick([3, 4, 7, 8, 16, 33]) for _ in range(pick([1, 2]))]
    operands = pick(subsets(("scale", "bias", "input_bias", "residual")))
    dtype = pick(DTYPES)
    return Norm(
        (pick([1, 2, 5]), *spatial, groups * pick([2, 3, 4, 10, 16])),
        groups,
        axis=pick([-1, 1, len(spatial)]),
        dtype=dtype,
        activation=pick(ACTIVATIONS),
        operands=operands,
        per_sample=pick([(), operands[:1], operands]),
        parameter_dtype=pick([dtype, "float32"]),
        result_dtype=pick([None, None, pick(DTYPES[1:]) if dtype == "float32" else "float32"]),
    )


def draw_other_norm(rng):
    case = [draw_norm, draw_small_norm, draw_long_norm][rng.choice([0, 0, 1, 2])](rng)
    kind = str(rng.choice(["batch", "batch", "layer", "rms"]))
    reduced = math.prod(case.x[:-1]) if kind == "batch" else case.x[-1]
    # So few values have a gradient that is mostly rounding.
    return case.as_kind(kind) if reduced >= 6 else draw_other_norm(rng)


def draw_depthwise(rng):
    pick = lambda options: options[rng.integers(len(options))]
    kernel = pick(
        [
            (3,),
            (4,),
            (5,),
            (31,),
            (int(rng.integers(10, 34)),),
            (70,),
            (3, 3),
            (3, 3),
            (5, 5),
            (7, 7),
            (7, 4),
            (1, 9),
            (13, 15),
            (3, 3, 3),
            (5, 5, 5),
        ]
    )
    if rng.random() < 0.4:  # Any window is compiled for.
        kernel = tuple(int(rng.integers(1, {1: 24, 2: 10, 3: 4}[len(kernel)])) for _ in kernel)
    longest = {1: 400, 2: 36, 3: 9}[len(kernel)]
    channels = pick([3, 6, 8, 16, 24, 40, 54, 136])
    step = pick([2, 2, 3, 4])
    dilation = tuple(pick([1, 2, 3, 7]) for _ in kernel)
    window = pick([{}, {}, {"stride": step}, {"rhs_dilation": dilation}, {"lhs_dilation": step}])
    reaches = np.subtract(kernel, 1) * window.get("rhs_dilation", 1)
    uneven = tuple((int(rng.integers(r + 1)), int(r))[:: pick([1, -1])] for r in reaches)
    spatial = "DHW"[-len(kernel) :]
    dtype = pick([*DTYPES, "bfloat16"])
    return Conv(
        (pick([1, 2, 5]), *(int(rng.integers(1, longest)) for _ in kernel), channels),
        (*kernel, 1, channels),
        padding=uneven if "lhs_dilation" in window else pick(["SAME", uneven]),
        layout=pick([None, None, None, (f"NC{spatial}", f"OI{spatial}", f"NC{spatial}")]),
        dtype=dtype,
        bias=pick([None, dtype, "float32"]),
        activation=pick([None] * 4 + ACTIVATIONS),
        **window,
    )


def draw_dense(rng):
    pick = lambda options: options[rng.integers(len(options))]
    kernel = pick([(1,), (7,), (20,), (1, 1), (3, 3), (3, 3), (3, 3), (4, 4), (2, 5), (3, 3, 3)])
    sizes = {1: range(1, 400), 2: [*range(1, 30), *[8, 16, 24, 32] * 6], 3: range(1, 10)}
    dense = (1, pick([3, 8, 12, 16, 32, 64, 136]), pick([1, 3, 8, 16, 32, 48, 64, 64, 128]))
    width = pick([2, 4, 8, 16, 24])
    groups, inputs, outputs = pick([dense, dense, (pick([2, 5, 16]), width, width), (3, 8, 16)])
    uneven = tuple((int(rng.integers(k)), k - 1) for k in kernel)
    window = pick([{}, {}, {}, {"stride": 2}, {"rhs_dilation": 2}, {"lhs_dilation": 2}])
    dtype = pick(["float16", "bfloat16"] * 3 + ["float32"])
    return Conv(
        (pick([1, 2, 5]), *(pick(sizes[len(kernel)]) for _ in kernel), groups * inputs),
        (*kernel, inputs, groups * outputs),
        padding=uneven if "lhs_dilation" in window else pick(["SAME", uneven]),
        dtype=dtype,
        bias=pick([None, dtype, "float32"]),
        activation=pick([None] * 4 + ACTIVATIONS),
        precision=None,
        **window,
    )


def draw_wide(rng, widths=(32, 40, 64, 96, 128, 200)):
    """What the wgmma engine takes."""
    case, pick = draw_implicit_gemm(rng), lambda options: options[rng.integers(len(options))]
    groups = pick([1, 1, 1, 2])
    inputs, outputs = pick(widths), groups * pick(widths)
    shapes = {"x": (*case.x[:-1], groups * inputs), "w": (*case.w[:-2], inputs, outputs)}
    return dataclasses.replace(case, **shapes, layout=None, precision=None)


def draw_for_fp8(rng):
    return draw_wide(rng, range(64, 448, 8))


def draw_padded(rng):
    """With padding that the kernels gather, and wide channels that may not be whole vectors."""
    while True:
        case = draw_wide(rng, (24, 36, 64, 100)) if rng.random() < 0.6 else draw_implicit_gemm(rng)
        if case.lhs_dilation == 1:
            return _with_modes(case, rng)


def _with_modes(case, rng):
    sizes = zip(case.x[1:-1], case.pads, strict=True)
    fitting = (["zeros", "edge", *["wrap", "reflect"] * (max(pair) < n)] for n, pair in sizes)
    return dataclasses.replace(case, modes=tuple(str(rng.choice(modes)) for modes in fitting))


def draw_gathered(rng):
    """With an x that is joined or repeated, if the planner has no rewrite for it."""
    while True:
        case = draw_wide(rng, (32, 64, 96, 200)) if rng.random() < 0.6 else draw_implicit_gemm(rng)
        axis = int(rng.integers(1, len(case.x)))
        if case.lhs_dilation != 1 or case.layout or case.x[axis] < 2:
            continue
        if axis == len(case.x) - 1 and case.groups > 1:
            continue
        case = dataclasses.replace(case, activation=None)
        factors = tuple(math.gcd(size, int(rng.choice([2, 3, 4]))) for size in case.x[1:-1])
        length = int(rng.choice([16 * (case.x[axis] // 32) or 1, rng.integers(1, case.x[axis])]))
        found = Repeated(case, factors) if max(factors) > 1 else Joined(case, axis, length)
        if found.is_gathered():
            return found


def draw_padded_depthwise(rng):
    case = draw_depthwise(rng)
    while case.lhs_dilation != 1 or min(map(min, case.pads)) < 0:
        case = draw_depthwise(rng)
    return _with_modes(case, rng)


def draw_implicit_gemm(rng):
    """Any widths of groups, with strides, dilations and paddings together, in either layout."""
    pick = lambda options: options[rng.integers(len(options))]
    rank = pick([1, 2, 2, 3])
    each = lambda options: tuple(pick(options) for _ in range(rank))
    kernel = each({1: [1, 2, 5, 21, 41], 2: [1, 2, 3, 3, 4, 7, 9], 3: [1, 2, 3, 3]}[rank])
    groups, widths = pick([1, 1, 2, 3, 5, 16]), [1, 2, 3, 4, 6, 8, 12, 20, 21]
    inputs, outputs = (pick(widths + [58, 150] * (groups < 3)) for _ in range(2))
    dilation, is_transposed = pick([1, 1, each([1, 2, 3, 6])]), rng.random() < 0.25
    reaches = np.subtract(kernel, 1) * dilation
    uneven = tuple((int(rng.integers(r + 2)), int(r))[:: pick([1, -1])] for r in reaches)
    spatial, dtype, is_first = "DHW"[-rank:], pick(DTYPES), rng.random() < 0.3
    return Conv(
        (pick([1, 2, 5]), *each(range(1, {1: 600, 2: 34, 3: 11}[rank])), groups * inputs),
        (*kernel, inputs, groups * outputs),
        padding=uneven if is_transposed else pick(["SAME", uneven]),
        rhs_dilation=dilation,
        layout=(f"NC{spatial}", f"OI{spatial}", f"NC{spatial}") if is_first else None,
        dtype=dtype,
        bias=None if is_first else pick([None, dtype, "float32"]),
        activation=None if is_first else pick([None] * 6 + ACTIVATIONS),
        precision=pick([None, None, "highest"]),
        **{"lhs_dilation" if is_transposed else "stride": pick([1, each([1, 2, 2, 3, 4])])},
    )


def draw_small_norm(rng):
    """Many samples of few positions, which subblocks take on a GPU."""
    case = draw_norm(rng)
    channels = case.groups * int(rng.choice([5, 8, 24, 64, 1000 // case.groups]))
    shape = (int(rng.integers(1, 300)), int(rng.choice([1, 1, 2, 9, 25])), channels)
    return dataclasses.replace(case, x=shape, axis=min(case.axis, 1))


def draw_epilogue(rng):
    """A dense convolution with what `accelerate` puts into its epilogue."""
    case = draw_dense(rng)
    return dataclasses.replace(
        case,
        activation=[None, "relu"][rng.integers(2)],
        residual=case.lhs_dilation == 1 and rng.random() < 0.7,
    )


def draw_long_norm(rng):
    """A sample of these takes a subgrid of blocks on a GPU."""
    case = draw_norm(rng)
    positions = int(rng.integers(100, 600_000 // case.x[-1] + 101))
    return dataclasses.replace(
        case, x=(min(case.x[0], 2), positions, case.x[-1]), axis=min(case.axis, 1)
    )


def draw_forked_norm(rng):
    case = [draw_norm, draw_small_norm, draw_long_norm, draw_other_norm][rng.integers(4)](rng)
    operands = tuple(name for name in case.operands if name != "residual")
    return Forked(dataclasses.replace(case, operands=operands, result_dtype=None))


def draw_programmed(rng):
    """With an activation that has no name before the op, behind it, or both."""
    draws = [*[draw_wide] * 3, draw_implicit_gemm, draw_depthwise, draw_norm, draw_other_norm]
    case = dataclasses.replace(draws[rng.integers(len(draws))](rng), activation=None)
    if isinstance(case, Conv):
        case = dataclasses.replace(case, layout=None)
    else:
        operands = tuple(name for name in case.operands if name != "input_bias")
        case = dataclasses.replace(case, axis=-1, operands=operands, result_dtype=None)
    before, after = (tuple(rng.choice(list(STEPS), rng.integers(3)).tolist()) for _ in range(2))
    return Programmed(case, before, after) if before or after else draw_programmed(rng)


def draw_for_hostile_data(rng):
    """A bare dense convolution in float32."""
    while True:
        case = [draw_wide, draw_wide, draw_padded, draw_implicit_gemm][rng.integers(4)](rng)
        if case.groups == 1:
            bare = {"bias": None, "activation": None, "precision": None}
            return dataclasses.replace(case, dtype="float32", **bare)


def draw_pool(rng):
    pick = lambda options: options[rng.integers(len(options))]
    window = (*(pick([1, 2, 3, 5]) for _ in range(rng.integers(3))), pick([2, 3, 4]))
    return Pool(
        (pick([1, 2, 5]), *(int(rng.integers(k, 20)) for k in window), pick([1, 3, 4, 8, 24])),
        window,
        tuple(pick([1, 2, 2, 3]) for _ in window),
        pick(["VALID", "SAME", tuple(tuple(rng.integers(k, size=2).tolist()) for k in window)]),
        pick(DTYPES),
        pick(["max", "max", "sum", "mean"]),
    )


def wanted_of(case, rng):
    options = subsets(tuple(case.inputs()))
    return options[rng.integers(len(options))] if rng.random() < 0.4 else None
