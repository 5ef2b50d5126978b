"""XLA hands kernels views of larger buffers: at any element's offset, and overlapping."""

import contextlib
import dataclasses

import jax.numpy as jnp
import numpy as np
import pytest
from helpers.cases import Conv, Norm
from helpers.geometries.wgmma import ON_HOPPER
from helpers.support import ON_GPU, displaced, forced, run_ours
from jax import lax

pytestmark = pytest.mark.optimised

ALL_OF_A_NORM = ("scale", "bias", "input_bias", "residual")
PLANES = ("NCHW", "OIHW", "NCHW")
# Each keeps its input's shape, and comes with the plans that a GPU is to run.
ENGINES = {
    "norm": (Norm((8, 256, 64), 4), None),
    "norm-channels-first": (
        Norm((2, 96, 16), 4, 1, activation="silu", operands=ALL_OF_A_NORM),
        None,
    ),
    "depthwise": (Conv((2, 12, 12, 16), (3, 3, 1, 16), bias="float32", activation="silu"), None),
    "depthwise-tensor": (Conv((2, 16, 16, 16), (7, 7, 1, 16)), None),
    "depthwise-odd": (Conv((2, 9, 10, 5), (3, 2, 1, 5)), None),
    "planar": (Conv((2, 12, 16, 8), (3, 3, 1, 8), layout=PLANES), None),
    "implicit-gemm": (Conv((2, 16, 16, 16), (3, 3, 16, 16), bias="float32"), "implicit-gemm"),
    "wgmma": (Conv((2, 8, 8, 64), (3, 3, 64, 64), bias="float32"), "wgmma" * ON_HOPPER),
    "cudnn": (Conv((2, 8, 8, 72), (3, 3, 72, 72), bias="bfloat16", residual=True), "cudnn"),
}


@pytest.fixture(params=ENGINES)
def case(request):
    case, plans = ENGINES[request.param]
    with forced(plans) if plans and ON_GPU else contextlib.nullcontext():
        yield dataclasses.replace(case, dtype="bfloat16")


def test_displaced_buffers(case):
    for seed in (1, 2):
        with displaced(seed):
            case.check()


def layer_of(case):
    """From a flat x to a flat y, in the order in which the kernel has them."""
    inputs = case.inputs()
    is_planar = getattr(case, "layout", None) or getattr(case, "axis", -1) == 1
    axis = 1 if is_planar else -1
    x = np.moveaxis(inputs.pop("x"), -1, axis)

    def layer(flat):
        y = case.ours(jnp.moveaxis(flat.reshape(x.shape), axis, -1), **inputs)
        return jnp.moveaxis(y, -1, axis).ravel()

    return layer, x.ravel()


def test_slices_and_updates(case):
    layer, x = layer_of(case)
    room = np.concatenate([x[:1], x, x[:7]])

    def views(x, first, second, third):
        return (
            layer(x),
            layer(first[1 : 1 + x.size]),
            second.at[3 : 3 + x.size].set(layer(x)),
            third.at[8:].set(layer(third[1 : 1 + x.size])),
        )

    y, *others = run_ours(views, x, room, room, room)
    for other, start in zip(others, (0, 3, 8), strict=True):
        np.testing.assert_array_equal(other[start : start + x.size], y)
    np.testing.assert_array_equal(others[1][:3], room[:3])
    np.testing.assert_array_equal(others[1][-5:], room[-5:])


@pytest.mark.parametrize("shift", [0, 1], ids=["in-place", "overlapping"])
def test_a_loop_whose_offset_moves(case, shift):
    """Some of its steps are aligned and some are not, within one CUDA graph."""
    layer, x = layer_of(case)
    steps, pitch = 9, x.size + 1
    room = np.tile(np.append(x, x[0]), steps)

    def loop(x, room):
        def step(i, room):
            y = layer(lax.dynamic_slice(room, (i * pitch,), x.shape))
            return lax.dynamic_update_slice(room, y, (i * pitch + shift,))

        return layer(x), lax.fori_loop(0, steps, step, room).reshape(steps, pitch)

    y, rows = run_ours(loop, x, room)
    np.testing.assert_array_equal(rows[:, shift : shift + x.size], np.tile(y, (steps, 1)))
