"""Draws programs that compose `accelerate`'s rewrites, on data that punishes an added rounding.

The judge is the same program in float64, on the same stored inputs. It prints each result or
gradient whose error is above twice stock JAX's.
"""

import argparse
import functools
import math
import random
import sys

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

import jaxconv

CHANNELS = 32
# As on a GPU, stock then rounds a 16-bit convolution's result.
ROUNDING = {"xla_allow_excess_precision": False}
KINDS = "large mean", "shared component", "constant channels", "outliers", "paired channels"


def data(rng, shape, kind):
    """Channels last."""
    noise = rng.standard_normal(shape)
    if kind == "large mean":
        return noise + 50
    if kind == "shared component":
        return noise + 30 * rng.standard_normal((*shape[:-1], 1))
    if kind == "constant channels":
        return np.where(rng.random(shape[-1]) < 0.5, noise, 20)
    if kind == "paired channels":
        return np.tile(noise[..., : shape[-1] // 2], 2) + 0.02 * noise
    noise[:, 0, 0] = noise[:, -1, -1] = 100
    return noise


def kernel(rng, shape, kind):
    """It cancels what the data of that kind has in common."""
    noise = rng.standard_normal(shape) / math.sqrt(math.prod(shape[:-1]))
    if kind == "paired channels" and shape[2] > 1:
        return np.concatenate([half := noise[:, :, : shape[2] // 2], -half], 2)
    return noise - noise.mean(2 if shape[2] > 1 else (0, 1), keepdims=True)


def cotangent(rng, shape):
    """One that alternates has partial sums that cancel."""
    signs = (-1.0) ** np.indices(shape[1:3]).sum(0)[..., None]
    return rng.standard_normal(shape) + rng.choice([0, 10]) * signs


def wide(x):
    return x.astype(jnp.promote_types(x.dtype, "float32"))


class Program:
    """A seed draws the same steps at every trace. `parameter` supplies the arrays."""

    STEPS = "frozen upsampled gated joined bottleneck steep transposed padded dilated multiplied"

    def __init__(self, seed, parameter):
        self.random, self.parameter, self.steps = random.Random(seed), parameter, []

    def __call__(self, x):
        for _ in range(self.random.choice([1, 1, 2, 2, 3])):
            self.steps.append(self.random.choice(self.STEPS.split()))
            x = getattr(self, self.steps[-1])(x)
        return x

    def vector(self, mean, deviation, shape=(CHANNELS,)):
        return self.parameter(lambda rng, _: rng.normal(mean, deviation, shape), "float32")

    def conv(self, x, size=3, outputs=CHANNELS, groups=1, padding="VALID", **window):
        shape = size, size, x.shape[-1] // groups, outputs
        w = self.parameter(lambda rng, kind: kernel(rng, shape, kind), None).astype(x.dtype)
        numbers = "NHWC", "HWIO", "NHWC"
        return lax.conv_general_dilated(
            *(x, w, window.pop("strides", (1, 1)), padding),
            **window,
            dimension_numbers=numbers,
            feature_group_count=groups,
            precision="highest",
        )

    def activation(self, x):
        """Smooth, since a rounding may put a value on either side of a kink."""
        return self.random.choice([jax.nn.silu, jax.nn.gelu, jax.nn.elu, lambda x: x])(x)

    def ending(self, y, x):
        """From float32 to x's dtype, before or behind a residual and an activation."""
        y = y.astype(x.dtype) if self.random.random() < 0.6 else y
        y = y + x if y.shape == x.shape and self.random.random() < 0.5 else y
        return self.activation(y).astype(x.dtype)

    def norm(self, x, axes):
        h = wide(x).reshape(*x.shape[:-1], -1, 1 if 0 in axes else 4)
        h = (h - h.mean(axes, keepdims=True)) * lax.rsqrt(h.var(axes, keepdims=True) + 1e-5)
        return h.reshape(x.shape) * self.vector(1, 0.2) + self.vector(0, 0.5)

    def frozen(self, x):
        y = wide(self.conv(x, self.random.choice([1, 3])))
        mean = self.vector(0, self.random.choice([0.1, 10]))
        return self.ending((y - mean) * self.vector(1, 0.3) + self.vector(0, 1), x)

    def upsampled(self, x):
        return self.conv(x.repeat(2, 1).repeat(2, 2)) if x.shape[1] < 20 else self.conv(x)

    def gated(self, x):
        return self.conv(x * self.vector(1, 0.01, (len(x), 1, 1, CHANNELS)).astype(x.dtype), 1)

    def excited(self, x):
        h = self.activation(self.norm(self.conv(x, 1), self.random.choice([(0, 1, 2), (1, 2, 4)])))
        h = h.astype(x.dtype)
        squeezed = wide(h).mean((1, 2), keepdims=True) * self.vector(0, 1)
        return h * jax.nn.sigmoid(squeezed).astype(x.dtype)

    def between(self, x):
        y = self.conv(x, self.random.choice([1, 3])) + self.vector(0, 10).astype(x.dtype)
        h = self.activation(self.norm(y, self.random.choice([(0, 1, 2), (1, 2, 4)])))
        return self.conv(h.astype(x.dtype), padding="SAME")

    def joined(self, x):
        return self.conv(jnp.concatenate([x, x + 0.02 * self.conv(x, 1)], -1))

    def bottleneck(self, x):
        y = self.conv(self.conv(x, 1, 4), 1)
        return self.ending(self.norm(y, (0, 1, 2)), x)

    def steep(self, x):
        y = self.norm(self.conv(x, 1), (1, 2, 4))
        return jnp.sin(self.random.choice([1, 30]) * y).astype(x.dtype)

    def transposed(self, x):
        if x.shape[1] >= 20:
            return x
        h = self.conv(x, 2, padding=[(1, 1)] * 2, lhs_dilation=(2, 2))
        h = h + self.vector(0, 10).astype(x.dtype)
        return self.conv(self.ending(self.norm(h, (1, 2, 4)), h), 1) + self.conv(h, 1)

    def padded(self, x):
        x = jnp.pad(x, [(0, 0), (2, 1), (1, 2), (0, 0)])
        return self.ending(
            wide(self.conv(x, groups=self.random.choice([1, 4, CHANNELS]))) + self.vector(-4, 1), x
        )

    def dilated(self, x):
        line = x.reshape(len(x), -1, CHANNELS)
        w = self.parameter(
            lambda rng, kind: kernel(rng, (1, 3, 1, CHANNELS), kind)[0], None
        ).astype(x.dtype)
        window = (1,), "SAME", None, (2,), ("NWC", "WIO", "NWC"), CHANNELS
        return lax.conv_general_dilated(line, w, *window, precision="highest").reshape(x.shape)

    def multiplied(self, x):
        return self.conv(x[..., :4], groups=4, padding="SAME")


def rms(values):
    return np.sqrt(np.mean(np.square(values)))


def typical(errors):
    """Where one rounding decides a whole channel's sum, the largest errors are a matter of luck."""
    return np.quantile(np.abs(errors), 0.75) if errors.size == CHANNELS else rms(errors)


def faults_of(seed):
    """A sum for each channel can be three times better or worse than stock's by the luck of a few
    roundings. So it is at fault only if it is also worse on most of five other draws of the data.
    """
    others = functools.cache(lambda: [dict(excesses_of(seed, redraw)) for redraw in range(1, 6)])
    for (name, size), text in excesses_of(seed):
        if size > CHANNELS or sum((name, size) in found for found in others()) > 2:
            yield text


def excesses_of(seed, redraw=0):
    rng, parameters = np.random.default_rng(seed), []
    dtype = jnp.dtype(rng.choice(["bfloat16", "bfloat16", "bfloat16", "float16", "float32"]))
    stored, kind = dtype if rng.random() < 0.75 else "float32", rng.choice(KINDS)
    rng = np.random.default_rng([seed, redraw]) if redraw else rng

    def draw(make, own_dtype):
        parameters.append(make(rng, kind).astype(own_dtype or stored))
        return jnp.asarray(parameters[-1])

    x = data(rng, (2, 12, 12, CHANNELS), kind).astype(dtype)
    program = Program(seed, draw)
    dy = cotangent(rng, jax.eval_shape(program, x).shape).astype(dtype)

    def model(x, *parameters):
        remaining = iter(parameters)
        return Program(seed, lambda *_: next(remaining))(x)

    def results(function, *arrays):
        def run(dy, *inputs):
            y, pullback = jax.vjp(function, *inputs)
            return function(*inputs), y, *pullback(dy)

        return [np.float64(a) for a in jax.jit(run, compiler_options=ROUNDING)(*arrays)]

    with jaxconv.options(implementation="native"):
        ours = results(jaxconv.accelerate(model), dy, x, *parameters)
        records = jaxconv.explain(jaxconv.accelerate(model))(x, *parameters)
    assert records and all("xla" not in record.engines for record in records), records
    with jax.default_device(jax.devices("cpu")[0]):
        stock = results(model, dy, x, *parameters)
        with jax.enable_x64():
            exact = results(model, *map(np.float64, (dy, x, *parameters)))

    # XLA takes seconds to tune for a GPU, so that is asked only where the CPU's stock is better.
    on_this_device = functools.cache(lambda: results(model, dy, x, *parameters))
    names = ["y", "y under vjp", "dx", *(f"gradient {i}" for i in range(len(parameters)))]
    # Float32 sums differ by their order.
    floor = 16 * float(jnp.finfo("float32").eps)
    for name, mine, theirs, truth in zip(names, ours, stock, exact, strict=True):
        error, stocks = (typical(values - truth) / rms(truth) for values in (mine, theirs))
        if jax.default_backend() != "cpu" and not error <= 2 * stocks + floor:
            stocks = typical(on_this_device()[names.index(name)] - truth) / rms(truth)
        if np.isfinite(stocks) and not error <= 2 * stocks + floor:
            off = f"{error:.2g}, and stock's by {stocks:.2g}"
            about = f"seed {seed}, {dtype}, {kind}, {program.steps}"
            yield (name, truth.size), f"{about}: {name} {truth.shape} is off by {off}"


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("seed", type=int)
    parser.add_argument("count", type=int)
    first, count = vars(parser.parse_args()).values()
    faults = (fault for seed in range(first, first + count) for fault in faults_of(seed))
    sys.exit(bool([print(fault, flush=True) for fault in faults]))
