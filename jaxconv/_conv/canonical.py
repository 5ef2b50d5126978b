"""Between lax's validated arguments and the op's, and what is left to lax."""

import math
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from jaxconv._arrays import KERNEL_DTYPES, Arrays, Shape, accumulator
from jaxconv._conv import kernels
from jaxconv._conv.geometry import Geometry, Params
from jaxconv._conv.problem import ConvProblem, Form
from jaxconv._conv.rewrites import Conv
from jaxconv._core.arguments import is_static
from jaxconv._core.notes import expected_platform
from jaxconv._core.options import Options
from jaxconv._core.shards import with_split
from jaxconv._sharding.split import GROUPS, INPUTS, OUTPUTS, MeshAxes, Split, typed_spec
from jaxconv._sharding.types import leading_sharding, resharded
from jaxconv._stages import epilogue
from jaxconv._stages.activations import AnyActivation, activate

# With more, three TF32 products for each term would leave little gain over XLA.
_MOST_EXACT_TAPS = 32


def refusal(lhs: Any, rhs: Any, params: Params, out: Any) -> str:
    """Why no engine takes this convolution; empty if there may be one."""
    if reason := refusal_anywhere(lhs, rhs, params, out):
        return reason
    split = _typed_split(lhs, rhs, params, out)
    return split.refusal if split else ""


def refusal_anywhere(lhs: Any, rhs: Any, params: Params, out: Any) -> str:
    """The same, however its arrays are split."""
    if lhs.dtype not in KERNEL_DTYPES or out.dtype not in KERNEL_DTYPES:
        return f"the kernels take 16- to 64-bit floats, got {lhs.dtype} with a {out.dtype} result"
    if not 1 <= lhs.ndim - 2 <= 3:
        return f"the kernels take 1 to 3 spatial axes, got {lhs.ndim - 2}"
    batch_axis = params["dimension_numbers"].lhs_spec[0]
    if not is_static(lhs.shape[:batch_axis] + lhs.shape[batch_axis + 1 :] + rhs.shape):
        return f"only the batch may be symbolic, got shapes {lhs.shape} and {rhs.shape}"
    if not isinstance(params["precision"], tuple | None):
        return f"the kernels take a lax.Precision, got precision={params['precision']}"
    return ""


def _is_exact(dtype: np.dtype, geometry: Geometry) -> bool:
    """A small window over one channel is a filter or a stencil, which XLA seldom rounds to TF32."""
    is_small = math.prod(geometry.each("kernel")) <= _MOST_EXACT_TAPS
    return dtype == np.float32 and geometry.in_channels == 1 and is_small


def described(lhs: Shape, rhs: Any, params: Params) -> ConvProblem:
    """As far as the planner and a split depend on it. `rhs` is the kernel's type."""
    precision = params["precision"] or (lax.Precision.DEFAULT,) * 2
    geometry, options = Geometry.of_lax(lhs, rhs.shape, params), Options(in_model=True)
    is_exact = _is_exact(rhs.dtype, geometry)
    stored = kernels.layout_of(params["dimension_numbers"].rhs_spec)
    problem = ConvProblem(
        rhs.dtype, (), None, options, geometry, False, precision, is_exact, stored_layout=stored
    )
    return problem.with_input_dilation(tuple(map(int, params["lhs_dilation"])))


def _typed_split(lhs: Any, rhs: Any, params: Params, out: Any) -> Split | None:
    """From the types of lax's operands and result."""
    if not any(any(typed_spec(aval)) for aval in (lhs, rhs, out)) or 0 in lhs.shape + out.shape:
        return None
    problem, (lhs_spec, (o, i, *taps), out_spec) = (
        described(lhs.shape, rhs, params),
        params["dimension_numbers"],
    )
    # The kernel has a batch axis, which is never split.
    orders = {
        "x": (lhs, channels_last(lhs_spec)),
        "y": (out, channels_last(out_spec)),
        "w": (rhs, (o, *taps, *((o, i) if problem.transposed else (i, o)))),
    }
    specs = {name: [typed_spec(aval)[i] for i in order] for name, (aval, order) in orders.items()}
    batch = {"x": lhs.shape[lhs_spec[0]], "y": out.shape[out_spec[0]], "w": 1}
    types = {
        name: jax.ShapeDtypeStruct((size, *problem.item_shape(name)), rhs.dtype)
        for name, size in batch.items()
    }
    mesh = next(aval.sharding.mesh for aval in (lhs, rhs, out) if any(typed_spec(aval)))
    split = with_split(problem, mesh, types, specs).split
    is_strided = problem.transposed and max(params["window_strides"]) > 1
    if split and (is_strided or params["batch_group_count"] > 1):
        reason = "a split sample takes neither batch groups nor strides on a dilated input"
        return split._replace(refusal=reason)
    return split


def from_lax(
    lhs: jax.Array,
    rhs: jax.Array,
    per_channel: Arrays,
    residual: jax.Array | None,
    params: Params,
    out: Any,
    activation: AnyActivation,
    options: Options,
) -> Conv:
    """The same convolution with channels last. `out` is the type of lax's result."""
    lhs_spec, rhs_spec, out_spec = params["dimension_numbers"]
    # 16-bit values are exact in TF32, so a wider result loses neither accuracy nor tensor cores.
    dtype = lhs.dtype
    if out.dtype != dtype and out.dtype.itemsize >= dtype.itemsize:
        dtype = accumulator(out.dtype)
    x = lhs.transpose(channels_last(lhs_spec)).astype(dtype)
    w = rhs.transpose(*rhs_spec[2:], rhs_spec[1], rhs_spec[0])
    w = w if options.wide_kernel else w.astype(dtype)
    if residual is not None:
        residual = residual.transpose(channels_last(out_spec)).astype(dtype)
    split = _typed_split(jax.typeof(lhs), jax.typeof(rhs), params, out)
    # The op puts its inputs where it needs them, but the parameters may be rearranged before that.
    outputs = split.of(GROUPS) + split.of(OUTPUTS) if split else ()
    w = _along_last_axes(w, split.of(INPUTS) if split else (), outputs)
    per_channel = {
        name: _along_last_axes(array if array.dtype == np.float32 else array.astype(dtype), outputs)
        for name, array in per_channel.items()
    }
    if (count := params["batch_group_count"]) > 1:  # Its parts of the batch are groups of channels.
        x = jnp.concatenate(jnp.split(_along_last_axes(x), count), axis=-1)
    inputs = {"x": x, "w": w, **per_channel, "residual": residual}
    geometry = Geometry.of_lax(lhs.shape, rhs.shape, params)
    problem = ConvProblem(
        dtype=dtype,
        inputs=tuple((name, array.dtype) for name, array in inputs.items() if array is not None),
        activation=activation,
        options=options,
        geometry=geometry,
        transposed=False,
        precision=params["precision"] or (lax.Precision.DEFAULT,) * 2,
        is_exact=_is_exact(lhs.dtype, geometry),
        planar=lhs_spec == out_spec == tuple(range(lhs.ndim)),
        stored_layout=kernels.layout_of(rhs_spec),
        split=split,
    )
    return Conv(x, w, per_channel, residual, problem)


def form_of(lhs: Shape, rhs: Any, params: Params) -> Form:
    """The planner's, for a model's convolution. `rhs` is the kernel's type."""
    batch = lhs[params["dimension_numbers"].lhs_spec[0]]
    return described(lhs, rhs, params).form(expected_platform(), batch)


def may_gather(lhs: Any, rhs: Any, params: Params, out: Any, options: Options) -> bool:
    """Whether the op would get x as lax has it, so that it can read padding or parts from it.

    Of a split sample it reads only padding that wraps, whose halos go round a ring of devices.
    """
    if options.implementation == "xla" or refusal_anywhere(lhs, rhs, params, out):
        return False
    if 0 in lhs.shape + rhs.shape + out.shape:
        return False
    axes, split = (
        Geometry.of_lax(lhs.shape, rhs.shape, params).axes,
        _typed_split(lhs, rhs, params, out),
    )
    wraps = any(axis.mode for axis in axes) and all(axis.is_invertible for axis in axes)
    if (split and split.refusal) or ((split or options.may_be_split) and not wraps):
        return False
    is_plain = max(params["lhs_dilation"]) == params["batch_group_count"] == 1
    return is_plain and all(axis.is_gatherable for axis in axes)


def gathers_padding(lhs: Any, rhs: Any, params: Params, out: Any, options: Options) -> bool:
    """Whether the op is to take the `padding_modes`, rather than a padded copy of x."""
    if not may_gather(lhs, rhs, params, out, options):
        return False
    insists = (
        options.implementation == "native"
        and not described(lhs.shape, rhs, params).geometry.is_depthwise
    )
    return insists or form_of(lhs.shape, rhs, params).gathers_padding


def _along_last_axes(array: jax.Array, *spec: MeshAxes) -> jax.Array:
    """Split like that over explicit axes, and whole along the axes before."""
    mesh = jax.typeof(array).sharding.mesh
    entries = [names or None for names in ((),) * (array.ndim - len(spec)) + spec]
    return array if mesh.empty else resharded(array, leading_sharding(mesh, array.ndim, entries))


def to_lax(y: jax.Array, params: Params, out: Any) -> jax.Array:
    y = in_layout(y, params["dimension_numbers"].out_spec)
    return resharded(y.astype(out.dtype), out.sharding)


def in_layout(data: jax.Array, spec: tuple[int, ...]) -> jax.Array:
    """From channels last to that of lax's dimension numbers."""
    return data.transpose(np.argsort(channels_last(spec)))


def channels_last(spec: tuple[int, ...]) -> tuple[int, ...]:
    return spec[0], *spec[2:], spec[1]


def check_window(params: Params) -> None:
    """lax leaves these mistakes to XLA, whose messages do not name the argument."""
    rank = len(params["window_strides"])
    for name in ("window_strides", "lhs_dilation", "rhs_dilation"):
        if len(params[name]) != rank or min(params[name], default=1) < 1:
            raise ValueError(f"{name} must be {rank} positive integers, got {params[name]}")


def through_lax(
    lhs: jax.Array,
    rhs: jax.Array,
    per_channel: Arrays,
    residual: jax.Array | None,
    params: Params,
    out: Any,
    activation: AnyActivation,
) -> jax.Array:
    lhs_spec, _, out_spec = params["dimension_numbers"]
    padding = params["padding"]
    if is_static(sum(padding, ())) and any(min(pair) < 0 for pair in padding):
        # XLA's CPU backend can return garbage for a negative padding.
        config = [(0, 0, 0)] * lhs.ndim
        for axis, pair, dilation in zip(lhs_spec[2:], padding, params["lhs_dilation"], strict=True):
            config[axis] = (*pair, dilation - 1)
        if 0 not in out.shape:
            lhs = lax.pad(lhs, lhs.dtype.type(0), config)
            params = {**params, "padding": ((0, 0),) * len(padding), "lhs_dilation": None}
    y = lax.conv_general_dilated(lhs, rhs, **params)
    if not per_channel and residual is None and activation is None:
        return y
    if jnp.issubdtype(y.dtype, jnp.floating):
        y = y.astype(accumulator(y.dtype))
    others = [i for i in range(y.ndim) if i != out_spec[1]]
    operands = {name: jnp.expand_dims(array, others) for name, array in per_channel.items()}
    if residual is not None:
        operands["residual"] = residual
    y = epilogue.preactivation({name: a.astype(y.dtype) for name, a in operands.items()}, y)
    return activate(activation, y, operands).astype(out.dtype)
