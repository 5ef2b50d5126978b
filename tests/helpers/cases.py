"""A test case of each op: its inputs, jaxconv's function, plain JAX's and the oracle's."""

import dataclasses
import math

import jax
import jax.numpy as jnp
import numpy as np

import jaxconv
from helpers import oracle
from helpers.support import (
    ON_GPU,
    assert_accurate,
    normal,
    run_ours,
    run_plain,
    with_gradients,
)
from jaxconv._conv.api import convolve
from jaxconv._conv.geometry import Mode
from jaxconv._core.arguments import hashable
from jaxconv._core.options import current_options

TF32_ROUNDING = 2.0**-10
JAX_ACTIVATIONS = {
    None: lambda z: z,
    "relu": jax.nn.relu,
    "silu": jax.nn.silu,
    "gelu": jax.nn.gelu,
    "gelu_exact": lambda z: jax.nn.gelu(z, approximate=False),
    "hard_swish": jax.nn.hard_swish,
    "relu6": jax.nn.relu6,
    "leaky_relu": jax.nn.leaky_relu,
    ("leaky_relu", 0.25): lambda z: jax.nn.leaky_relu(z, 0.25),
    "elu": jax.nn.elu,
    "mish": jax.nn.mish,
}
KINKS = {"relu": [0], "hard_swish": [-3, 3], "relu6": [0, 6], "leaky_relu": [0]}
KINKS["leaky_relu", 0.25] = [0]


class Case:
    """Arrays are channels last; a case with another layout transposes around the call."""

    rounding = None
    lax_is_right = True

    def avoid_kinks(self, inputs, dy):
        """Zeroes dy where rounding decides on which side of a kink the activation's input falls."""
        for kink in KINKS.get(self.activation, ()):
            z, _ = dataclasses.replace(self, activation=None).exact(**inputs)
            dy[np.abs(z - kink) < 0.05] = 0

    def exact_results(self, inputs, dy):
        y, pullback = self.exact(**inputs)
        return {"y": y, **pullback(dy)}

    def check(self, wanted=None, implementation="native", inputs=None, with_plain=True):
        inputs = inputs or self.inputs()
        y, pullback = self.exact(**inputs)
        dy = normal(99, y.shape, self.result_dtype or self.dtype)
        self.avoid_kinks(inputs, dy)
        wanted = tuple(inputs) if wanted is None else wanted
        ours = run_ours(
            with_gradients(self.ours, wanted), inputs, dy, implementation=implementation
        )
        plain = (
            run_plain(with_gradients(self.plain, wanted), inputs, dy)
            if with_plain and self.lax_is_right
            else None
        )
        assert set(ours) == {"y", *wanted}
        assert_accurate(ours, {"y": y, **pullback(dy)}, plain, self.rounding)
        return ours


@dataclasses.dataclass(frozen=True)
class Conv(Case):
    x: tuple
    w: tuple
    stride: int | tuple = 1
    padding: str | tuple = "SAME"
    lhs_dilation: int | tuple = 1
    rhs_dilation: int | tuple = 1
    layout: tuple | None = None
    dtype: str = "float32"
    bias: str | None = None  # its dtype
    activation: str | None = None
    precision: str | None = "highest"
    out_sharding: jax.P | None = None
    result_dtype: str | None = None
    residual: bool = False  # Only `accelerate` adds one, and never to a dilated input.
    modes: tuple = ()  # of each axis's padding, which the op then gathers

    @property
    def is_tf32(self):
        return (
            ON_GPU and self.precision != "highest" and "float32" in (self.dtype, self.result_dtype)
        )

    @property
    def rounding(self):
        # Behind an activation, a gradient is computed from a rounded z and a rounded dz.
        twice = 2 * float(jnp.finfo(self.dtype).eps) if self.activation else 0
        return max(twice, TF32_ROUNDING * self.is_tf32 * (2 if self.activation else 1))

    @property
    def lax_is_right(self):
        """XLA's CPU backend mishandles a negative padding, as in the gradient of a wide one."""
        reaches = [(k - 1) * d for k, d in zip(self.w, self.each(self.rhs_dilation), strict=False)]
        return all(
            0 <= p <= reach for pair, reach in zip(self.pads, reaches, strict=True) for p in pair
        )

    def each(self, value):
        return (value,) * (len(self.x) - 2) if isinstance(value, int) else value

    @property
    def groups(self):
        return self.x[-1] // self.w[-2]

    @property
    def pads(self):
        if not isinstance(self.padding, str):
            return self.padding
        windows = [
            (k - 1) * d + 1 for k, d in zip(self.w, self.each(self.rhs_dilation), strict=False)
        ]
        return jax.lax.padtype_to_pads(self.x[1:-1], windows, self.each(self.stride), self.padding)

    def inputs(self):
        fan_in = max(math.prod(self.w[:-1]), 1)
        inputs = {
            "x": normal(0, self.x, self.dtype),
            "w": normal(1, self.w, self.dtype, fan_in**-0.5),
        }
        if self.residual:
            inputs["residual"] = normal(3, self.exact(**inputs)[0].shape, self.dtype)
        return inputs | ({"bias": normal(2, self.w[-1:], self.bias)} if self.bias else {})

    def magnitudes(self, inputs, dy):
        """For each element of each result, the sum of those of its products."""
        return self.exact_results(*jax.tree.map(np.abs, (inputs, dy)))

    def assert_as_good_as_tf32(self, ours, inputs, dy):
        exact, magnitudes = self.exact_results(inputs, dy), self.magnitudes(inputs, dy)
        for name, value in ours.items():
            errors = np.abs(oracle.wide(value) - exact[name])
            assert (errors <= 2 * TF32_ROUNDING * magnitudes[name]).all(), name

    def _call(self, function, x, w, **extras):
        spatial = "DHW"[5 - len(self.x) :]
        natural = (f"N{spatial}C", f"{spatial}IO", f"N{spatial}C")
        layout = self.layout or natural
        x, w = (
            a.transpose([old.index(c) for c in new])
            for a, old, new in zip((x, w), natural, layout, strict=False)
        )
        # lax lists a window's axes in the kernel's order.
        order = [spatial.index(c) for c in layout[1] if c in spatial]
        window = [
            value if isinstance(value, str) else [self.each(value)[i] for i in order]
            for value in (self.stride, self.padding, self.lhs_dilation, self.rhs_dilation)
        ]
        rest = (self.groups, 1, self.precision, self.result_dtype, self.out_sharding)
        y = function(x, w, *window, layout, *rest, **extras)
        return y.transpose([layout[2].index(c) for c in natural[2]])

    def ours(self, x, w, bias=None, residual=None):
        def as_in_a_model(x, w, *arguments, bias, activation):
            out_spec = jax.lax.conv_dimension_numbers(x.shape, w.shape, arguments[4]).out_spec
            skip = (
                jnp.moveaxis(residual, -1, 1).transpose(np.argsort(out_spec))
                if residual is not None
                else None
            )
            rest = hashable(arguments), activation, current_options(), skip
            return convolve(x, w, bias, *rest, modes=tuple(Mode[name] for name in self.modes))

        function = (
            as_in_a_model if residual is not None or self.modes else jaxconv.conv_general_dilated
        )
        return self._call(function, x, w, bias=bias, activation=self.activation)

    def _copied(self):
        """The case for an x that holds the padding of the `modes`, and its positions in x."""
        axes = list(zip(self.x[1:-1], self.pads, self.modes, strict=True))
        taken = [np.arange(n) if m == "zeros" else np.pad(np.arange(n), p, m) for n, p, m in axes]
        pads = tuple(pair if mode == "zeros" else (0, 0) for _, pair, mode in axes)
        shape = (self.x[0], *map(len, taken), self.x[-1])
        return dataclasses.replace(self, x=shape, padding=pads, modes=()), (
            slice(None),
            *np.ix_(*taken),
        )

    def plain(self, x, w, bias=None, residual=None):
        if self.modes:
            case, index = self._copied()
            return case.plain(x[index], w, bias, residual)
        z = self._call(jax.lax.conv_general_dilated, x, w)
        total = sum((term for term in (bias, residual) if term is not None), z)
        return JAX_ACTIVATIONS[self.activation](total).astype(z.dtype)

    def exact(self, **inputs):
        if self.modes:
            case, index = self._copied()
            y, pullback = case.exact(**inputs | {"x": inputs["x"][index]})

            def folded(dy):
                gradients, dx = pullback(dy), np.zeros(inputs["x"].shape)
                np.add.at(dx, index, gradients["x"])
                return gradients | {"x": dx}

            return y, folded
        return oracle.conv(
            **inputs,
            strides=self.each(self.stride),
            padding=self.pads,
            lhs_dilation=self.each(self.lhs_dilation),
            rhs_dilation=self.each(self.rhs_dilation),
            groups=self.groups,
            activation=self.activation,
        )


@dataclasses.dataclass(frozen=True)
class Norm(Case):
    x: tuple
    groups: int
    axis: int = -1
    dtype: str = "float32"
    activation: str | None = None
    operands: tuple = ("scale", "bias")
    per_sample: tuple = ()
    parameter_dtype: str = "float32"
    result_dtype: str | None = None
    epsilon: float = 1e-5
    kind: str = "group"

    def as_kind(self, kind):
        """With the options that that norm has."""
        is_batch, lacks = kind == "batch", {"bias"} if kind == "rms" else ()
        return dataclasses.replace(
            self,
            kind=kind,
            groups={"group": self.groups, "batch": self.x[-1]}.get(kind, 1),
            axis=self.axis if is_batch or kind == "group" else -1,
            operands=tuple(name for name in self.operands if name not in lacks),
            per_sample=() if is_batch else self.per_sample,
        )

    def inputs(self):
        inputs = {"x": normal(0, self.x, self.dtype, 2) + jnp.dtype(self.dtype).type(1)}
        for seed, name in enumerate(self.operands, 1):
            if name == "residual":
                inputs[name] = normal(seed, self.x, self.dtype)
            else:
                shape = (self.x[0], self.x[-1]) if name in self.per_sample else self.x[-1:]
                inputs[name] = normal(seed, shape, self.parameter_dtype)
        return inputs

    def ours(self, x, residual=None, **parameters):
        own = {"num_groups": self.groups} if self.kind == "group" else {}
        own |= {"channel_axis": self.axis} if self.kind in ("group", "batch") else {}
        y = getattr(jaxconv, f"{self.kind}_norm")(
            jnp.moveaxis(x, -1, self.axis),
            **parameters,
            **own,
            residual=None if residual is None else jnp.moveaxis(residual, -1, self.axis),
            epsilon=self.epsilon,
            activation=self.activation,
            dtype=self.result_dtype,
        )
        return jnp.moveaxis(y[0] if self.kind == "batch" else y, self.axis, -1)

    def plain(self, x, scale=1.0, bias=0.0, input_bias=0.0, residual=0.0):
        def spread(parameter):
            per_sample = jnp.ndim(parameter) == 2
            return jnp.expand_dims(parameter, range(1, x.ndim - 1)) if per_sample else parameter

        u = x.astype(jnp.promote_types(x.dtype, "float32")) + spread(input_bias)
        positions, axes = math.prod(x.shape[1:-1]), oracle.REDUCED[self.kind]
        u = u.reshape(x.shape[0], positions, self.groups, x.shape[-1] // self.groups)
        u = u if self.kind == "rms" else u - u.mean(axes, keepdims=True)
        u = u / jnp.sqrt((u * u).mean(axes, keepdims=True) + self.epsilon)
        z = u.reshape(x.shape) * spread(scale) + spread(bias) + residual
        return JAX_ACTIVATIONS[self.activation](z).astype(self.result_dtype or x.dtype)

    def exact(self, **inputs):
        return oracle.norm(
            **inputs,
            kind=self.kind,
            groups=self.groups,
            epsilon=self.epsilon,
            activation=self.activation,
        )


@dataclasses.dataclass(frozen=True)
class Forked(Case):
    """A norm whose input is added to its result later, so that its backward pass gets a `dskip`."""

    norm: Norm

    def __getattr__(self, name):
        return getattr(self.norm, name)

    @property
    def rounding(self):
        return 2 * float(jnp.finfo(self.dtype).eps)

    def avoid_kinks(self, inputs, dy):
        self.norm.avoid_kinks(inputs, dy)

    def ours(self, x, **others):
        apart = lambda: jax.lax.optimization_barrier(self.norm.ours(x, **others)) + x
        return jaxconv.accelerate(apart)()

    def plain(self, x, **others):
        return self.norm.plain(x, **others) + x

    def exact(self, x, **others):
        y, pullback = self.norm.exact(x=x, **others)
        return y + oracle.wide(
            x
        ), lambda dy: (found := pullback(dy)) | {"x": found["x"] + oracle.wide(dy)}


@dataclasses.dataclass(frozen=True)
class OneShard(Case):
    """Its axis 1 is split over a mesh of one device, so that one GPU runs a shard's calls."""

    case: Conv | Norm

    def __getattr__(self, name):
        return getattr(self.case, name)

    @property
    def rounding(self):
        return self.case.rounding

    def avoid_kinks(self, inputs, dy):
        self.case.avoid_kinks(inputs, dy)

    def ours(self, x, **others):
        def split(x, others):
            return self.case.ours(jax.reshard(x, jax.P(None, "d")), **others)

        mesh = jax.sharding.Mesh(jax.devices()[:1], "d")
        x = jax.lax.with_sharding_constraint(x, jax.NamedSharding(mesh, jax.P()))
        with jax.sharding.use_abstract_mesh(mesh.abstract_mesh):
            return jax.sharding.explicit_axes(split, in_sharding=jax.P())(x, others)


@dataclasses.dataclass(frozen=True)
class Pool(Case):
    x: tuple
    window: int | tuple
    stride: int | tuple
    padding: str | tuple = "VALID"
    dtype: str = "float32"
    reduction: str = "max"
    activation = result_dtype = None
    each = Conv.each

    def reduced_by(self, reduction):
        return dataclasses.replace(self, reduction=reduction)

    @property
    def groups(self):
        return self.x[-1]

    @property
    def steps(self):
        window, strides, pads = self.each(self.window), self.each(self.stride), self.padding
        if isinstance(pads, str):
            pads = jax.lax.padtype_to_pads(self.x[1:-1], window, strides, pads)
        return {"window": window, "strides": strides, "padding": pads}

    def inputs(self):
        return {"x": normal(0, self.x, self.dtype)}

    def ours(self, x):
        return jaxconv.accelerate(self.plain)(x)

    def plain(self, x):
        window, strides, padding = self.steps.values()
        steps = (1, *window, 1), (1, *strides, 1), ((0, 0), *padding, (0, 0))
        if self.reduction == "max":
            return jax.lax.reduce_window(x, -np.inf, jax.lax.max, *steps)
        total = lambda x: jax.lax.reduce_window(x, 0.0, jax.lax.add, *steps)
        return total(x) / total(jnp.ones_like(x)) if self.reduction == "mean" else total(x)

    def exact(self, x):
        return oracle.pool(x, reduction=self.reduction, **self.steps)


def check_instances(case, shared):
    """A conv's per-example gradients, with a shared kernel or with one for each example."""
    x, w = case.inputs().values()
    ws = [w * (1 if shared else 2 ** (i % 4)) for i in range(len(x))]
    dy = normal(5, case.exact(x=x, w=w)[0].shape, case.dtype)
    one = lambda x, w, dy: with_gradients(case.ours, ("x", "w"))({"x": x, "w": w}, dy)
    mapped = jax.vmap(one, (0, None if shared else 0, 0))
    ours = run_ours(mapped, x[:, None], w if shared else np.stack(ws).astype(w.dtype), dy[:, None])
    for i in range(len(x)):
        y, pullback = case.exact(x=x[i : i + 1], w=ws[i])
        assert_accurate(
            {name: value[i] for name, value in ours.items()},
            {"y": y, **pullback(dy[i : i + 1])},
            rounding=case.rounding,
        )
