"""Seeded problems: values and gradients against the oracle, shapes and errors against lax."""

import jax
import numpy as np
import pytest
from cases import Conv, Norm
from support import ACTIVATIONS, DTYPES, ON_GPU, subsets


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
    )


def wanted_of(case, rng):
    options = subsets(tuple(case.inputs()))
    return options[rng.integers(len(options))] if rng.random() < 0.4 else None


def seeds(count):
    slow = [pytest.param(seed, marks=pytest.mark.slow) for seed in range(count // 3, count)]
    return pytest.mark.parametrize("seed", [*range(count // 3), *slow])


@seeds(100)
def test_conv(seed):
    rng = np.random.default_rng(seed)
    case = draw_conv(rng)
    try:
        expected = jax.eval_shape(case.plain, **case.inputs())
    except (TypeError, ValueError) as error:
        with pytest.raises(type(error)):
            case.ours(**case.inputs())
        return
    y = jax.eval_shape(case.ours, **case.inputs())
    assert (y.shape, y.dtype) == (expected.shape, expected.dtype)
    if y.size:
        case.check(wanted_of(case, rng))
    if y.size and not ON_GPU and seed % 2:
        case.check(implementation="auto")


@seeds(30)
def test_group_norm(seed):
    rng = np.random.default_rng(seed)
    case = draw_norm(rng)
    case.check(wanted_of(case, rng))
