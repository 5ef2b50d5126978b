"""Exports the programs that later releases must still run. Use the oldest supported JAX.

It adds those that a version's folder lacks, and never writes one again.
"""

import pathlib
import sys
import types

import jax
import jax.numpy as jnp
from flax import linen
from helpers.cases import Conv, Forked, Norm
from helpers.layers import LAYERS, Layer, grad_of
from helpers.neighbours import always, snake

import jaxconv


def _accelerated(plain, *stores, layer=LAYERS["conv"], fp8=False, **others):
    """`stores` are attributes or buffers that its calls must have."""
    ours = jaxconv.options(fp8=fp8)(jaxconv.accelerate(plain))
    return types.SimpleNamespace(ours=ours, plain=plain, args=layer.args, stores=stores, **others)


def _conv(x, w, padding="SAME", precision="highest"):
    numbers = ("NWC", "WIO", "NWC")
    return jax.lax.conv_general_dilated(x, w, (1,), padding, None, None, numbers, 1, 1, precision)


def _normal(x, axes):
    x -= x.mean(axes, keepdims=True)
    return x * jax.lax.rsqrt(jnp.square(x).mean(axes, keepdims=True) + 1e-3)


def _unit(x):
    return x / jnp.maximum(jnp.sqrt(jnp.square(x).sum(-1, keepdims=True)), 2.5)


def _floored(w):
    return w * jax.lax.rsqrt(jnp.maximum(jnp.square(w).mean((0, 1)), 0.04))


def _padded(x, w, mode):
    return _conv(jnp.pad(x, ((0, 0), (1, 1), (0, 0)), mode), w, "VALID")


def _joined(x, w, axis):
    return _conv(jnp.concatenate(jnp.split(x, [4], axis)[::-1], axis), w)


def _frozen(layer):
    """For what only a call that nobody differentiates has."""
    return lambda x, w, b: layer(*jax.lax.stop_gradient((x, w, b))) * x


def _with_moments(x, b):
    y, mean, variance = jaxconv.batch_norm(x, b)
    return y * jax.lax.stop_gradient(mean + variance)


def _conv_of_first(x, w, factor=1):
    x, w = x.reshape(4, 8, 6), w.reshape(8, 8, 3)
    return jax.lax.conv_general_dilated(x, w, (1,), [(1, 1)], (factor,), precision="highest")


_WIDE = Layer(Conv((2, 128, 256), (9, 256, 256), bias="float32"))
PROGRAMS = LAYERS | {
    "rms-norm-elu": Layer(Norm((4, 6, 8), 1, -1, "float32", "elu", ("scale",)).as_kind("rms")),
    "conv-leaky-relu": Layer(
        Conv((4, 6, 8), (3, 8, 8), bias="float32", activation=("leaky_relu", 0.25))
    ),
    "forked-norm": Layer(Forked(Norm((4, 6, 8), 2, activation="mish"))),
    "residual-block": _accelerated(lambda x, w, b: jax.nn.relu(_conv(x, w) + b + x)),
    "max-pooling": _accelerated(lambda x, w, b: linen.max_pool(x + b, (3,), (2,), "SAME")),
    "average-pooling": _accelerated(lambda x, w, b: linen.avg_pool(x + b, (2,), (2,))),
    "shared-max-pooling": _accelerated(
        lambda x, w, b: (x + b).reshape(4, 3, 2, 8).max(2), "shared max"
    ),
    "conv-snake": _accelerated(lambda x, w, b: snake(_conv(x, w), b + 4), "dcoefficient0"),
    "snake-conv": _accelerated(lambda x, w, b: _conv(snake(x, b + 4), w), "prologue_expression"),
    "snake-norm": _accelerated(
        lambda x, w, b: jaxconv.group_norm(snake(x, b + 4), num_groups=2), "dinput_coefficient0"
    ),
    "conv-norm-conv": _accelerated(
        lambda x, w, b: _conv(jax.nn.silu(_normal(_conv(x, w), (0, 1)) + b), w),
        "moments",
        "dprologue",
    ),
    "layer-norm-conv": _accelerated(lambda x, w, b: _conv(_normal(x, 2) + b, w), "prologue_norm"),
    "norm-with-floor": _accelerated(lambda x, w, b: _unit(x) * b, "floor"),
    "conv-wrap": _accelerated(lambda x, w, b: _padded(x, w, "wrap") + b, "padding_modes"),
    "conv-edge": _accelerated(lambda x, w, b: _padded(x, w, "edge") + b, "padding_modes"),
    "repeats-reflected": _accelerated(
        lambda x, w, b: _padded(jnp.repeat(x, 2, 1), w, "reflect") + b, "repeats", "padding_modes"
    ),
    "joined-positions": _accelerated(lambda x, w, b: _joined(x, w, 1) + b, "join_axis"),
    "joined-channels": _accelerated(
        lambda x, w, b: _joined(x.astype("float16"), w.astype("float16"), 2) + b,
        "join_axis",
        tolerance=1e-2,
    ),
    "fp8": _accelerated(
        lambda x, w, b: _conv(x, w, precision="default") / 4 + b,
        "fp8",
        layer=_WIDE,
        fp8=True,
        tolerance=6e-2,
    ),
    "norm-fp8": _accelerated(
        lambda x, w, b: _conv(jax.nn.silu(_normal(x, (0, 1)) + b), w / 4, precision="default"),
        "largest",
        layer=_WIDE,
        fp8=True,
        tolerance=6e-2,
    ),
    "frozen-norm": _accelerated(
        _frozen(lambda x, w, b: (_conv(x, w) - b) * jnp.cos(b) + b), "offset scale"
    ),
    "standardised-kernel": _accelerated(
        _frozen(lambda x, w, b: _conv(x, _normal(w, (0, 1)) * (b / 4))), "kernel_scale"
    ),
    "unit-kernel": _accelerated(
        _frozen(lambda x, w, b: _conv(x, _floored(w - w.mean((0, 1))))), "kernel_floor"
    ),
    "leaky-relu-conv": _accelerated(
        lambda x, w, b: _conv(jax.nn.leaky_relu(x, 0.25), w) + b, "prologue_slope"
    ),
    "forked-conv": _accelerated(lambda x, w, b: _conv(snake(x, b + 4), w).cumsum(1) + x, "dskip"),
    "residual-norm": _accelerated(
        lambda x, w, b: jax.nn.relu(_normal(x + b, (1, 2)) + jnp.sin(x)), "dinput_bias", "dresidual"
    ),
    "norm-with-moments": _accelerated(lambda x, w, b: _with_moments(x, b), "y moments"),
    "batch-norm-channels-first": _accelerated(
        lambda x, w, b: jaxconv.batch_norm(x, b[:6], channel_axis=1)[0], "outer_axes"
    ),
    "conv-channels-first": _accelerated(lambda x, w, b: _conv_of_first(x, w) + b[:, None], '"oik"'),
    "transposed-channels-first": _accelerated(
        lambda x, w, b: _conv_of_first(x, w, 2) + b[:, None], '"ior"'
    ),
}


def step_of(function, args):
    return grad_of(function, tuple(range(len(args))))


if __name__ == "__main__":
    folder = pathlib.Path(__file__).parent / "stored" / sys.argv[1]
    folder.mkdir(exist_ok=True)
    jax.config.update("jax_traceback_in_locations_limit", 0)
    jaxconv.set_options(implementation="native")
    for name, layer in PROGRAMS.items():
        if (path := folder / f"{name}.bin").exists():
            continue
        with always():
            exported = jax.export.export(
                jax.jit(step_of(layer.ours, layer.args)),
                platforms=("cpu", "cuda"),
                disabled_checks=jaxconv.export_checks(),
            )(*layer.args)
        missing = [
            word for word in getattr(layer, "stores", ()) if word not in exported.mlir_module()
        ]
        assert not missing, f"{name} lacks {missing}"
        path.write_bytes(exported.serialize())
