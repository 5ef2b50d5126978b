"""From lax's validated arguments to the op, or back to lax for what no engine takes."""

import dataclasses
import functools
from collections.abc import Mapping
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from jaxconv._conv import rewrites
from jaxconv._conv.problem import Axis, ConvProblem, Geometry
from jaxconv._conv.rules import CONVOLUTION
from jaxconv._core import derivatives, sharding
from jaxconv._core.activations import activate
from jaxconv._core.arguments import is_static
from jaxconv._core.lowering import refuse
from jaxconv._core.options import Options
from jaxconv._core.problem import KERNEL_DTYPES, Activation, accumulator

# The parameters of lax's `conv_general_dilated` equation.
Params = Mapping[str, Any]


def refusal(lhs: Any, rhs: Any, params: Params, out: Any) -> str:
    """Why no engine takes this convolution; empty if there may be one."""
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


def convolve(
    lhs: jax.Array,
    rhs: jax.Array,
    bias: jax.Array | None,
    residual: jax.Array | None,
    params: Params,
    out: Any,
    activation: Activation,
    options: Options,
) -> jax.Array:
    """`out` is the type of lax's result."""
    _check_window(params)
    reason = refusal(lhs, rhs, params, out)
    if reason and options.implementation == "native":
        raise refuse(ConvProblem.op, reason)
    if reason or options.implementation == "xla" or 0 in lhs.shape + rhs.shape + out.shape:
        assert residual is None
        return _through_lax(lhs, rhs, bias, params, out, activation)

    lhs_spec, rhs_spec, out_spec = params["dimension_numbers"]
    # 16-bit values are exact in TF32, so a wider result loses neither accuracy nor tensor cores.
    dtype = lhs.dtype
    if out.dtype != dtype and out.dtype.itemsize >= dtype.itemsize:
        dtype = accumulator(out.dtype)
    x = lhs.transpose(lhs_spec[0], *lhs_spec[2:], lhs_spec[1]).astype(dtype)
    w = rhs.transpose(*rhs_spec[2:], rhs_spec[1], rhs_spec[0]).astype(dtype)
    x, w = sharding.split_by_batch(x, x, 0), sharding.split_by_batch(w, x, None)
    if bias is not None:
        bias = sharding.split_by_batch(bias, x, None)
        bias = bias.astype(bias.dtype if bias.dtype == np.float32 else dtype)
    y_order = (out_spec[0], *out_spec[2:], out_spec[1])
    if residual is not None:
        residual = sharding.split_by_batch(residual.transpose(y_order).astype(dtype), x, 0)

    groups = params["feature_group_count"]
    if (count := params["batch_group_count"]) > 1:  # Its parts of the batch are groups of channels.
        groups, x = count, sharding.split_by_batch(x, x, None)
        x = jnp.concatenate(jnp.split(x, count), axis=-1)
    windows = zip(
        x.shape[1:-1],
        w.shape[:-2],
        params["window_strides"],
        params["rhs_dilation"],
        params["padding"],
        strict=True,
    )
    axes = tuple(Axis(*map(int, (*window, *padding))) for *window, padding in windows)
    geometry = Geometry(axes, x.shape[-1], w.shape[-1], int(groups))
    precision = params["precision"] or (lax.Precision.DEFAULT,) * 2
    channels_first = lhs_spec == out_spec == tuple(range(lhs.ndim))
    run = functools.partial(
        _apply,
        residual=residual,
        activation=activation,
        precision=precision,
        channels_first=channels_first,
        stored_layout=_kernel_layout(rhs_spec) if options.in_model else None,
        options=options,
    )
    input_dilation = tuple(map(int, params["lhs_dilation"]))

    def rewritten(x: jax.Array, w: jax.Array, bias: jax.Array | None) -> jax.Array:
        return rewrites.convolve(rewrites.Conv(x, w, bias, geometry, False), input_dilation, run)

    # A model's input stays alive anyway, so a stem does not save its rearranged copy as well.
    is_stem = options.in_model and max(input_dilation) == 1 and rewrites.copies_input(geometry)
    y = (jax.checkpoint(rewritten) if is_stem and not activation else rewritten)(x, w, bias)
    y = y.transpose(np.argsort(y_order))
    return sharding.resharded(y.astype(out.dtype), out.sharding)


def _kernel_layout(spec: tuple[int, ...]) -> str | None:
    """Flax's or Equinox's."""
    rank = len(spec) - 2
    return {(rank + 1, rank, *range(rank)): "kio", tuple(range(rank + 2)): "oik"}.get(tuple(spec))


def _check_window(params: Params) -> None:
    """lax leaves these mistakes to XLA, whose messages do not name the argument."""
    rank = len(params["window_strides"])
    for name in ("window_strides", "lhs_dilation", "rhs_dilation"):
        if len(params[name]) != rank or min(params[name], default=1) < 1:
            raise ValueError(f"{name} must be {rank} positive integers, got {params[name]}")


def _apply(
    conv: rewrites.Conv,
    residual: jax.Array | None,
    activation: Activation,
    precision: Any,
    channels_first: bool,
    stored_layout: str | None,
    options: Options,
) -> jax.Array:
    inputs = {"x": conv.x, "w": conv.w.reshape(1, *conv.w.shape)}
    if conv.bias is not None:
        inputs["bias"] = conv.bias[None]
    if residual is not None:  # The rewrites of such a convolution only reshape its result.
        item = (*conv.geometry.each("output"), conv.geometry.out_channels)
        inputs["residual"] = residual.reshape(conv.x.shape[0], *item)
    problem = ConvProblem(
        dtype=conv.x.dtype,
        inputs=tuple((name, array.dtype) for name, array in inputs.items()),
        activation=activation,
        options=options,
        geometry=conv.geometry,
        transposed=conv.transposed,
        precision=precision,
        outputs_last=True,
        stored_layout=None if conv.transposed else stored_layout,
    )
    # XLA cancels these transposes against those that made the call channels-last. Either form runs
    # anywhere, but where it has no kernel, a planar x is transposed again for the backward pass.
    planar = channels_first and problem.can_be_planar(jax.default_backend())
    is_narrow = conv.geometry.is_narrow and conv.x.dtype.itemsize == 2
    final = dataclasses.replace(problem, planar=planar, outputs_last=is_narrow)
    y = derivatives.apply(CONVOLUTION, final, problem.converted(inputs, final))
    return final.converted({"y": y}, problem)["y"]


def _through_lax(
    lhs: jax.Array,
    rhs: jax.Array,
    bias: jax.Array | None,
    params: Params,
    out: Any,
    activation: Activation,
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
    if bias is None and activation is None:
        return y
    if jnp.issubdtype(y.dtype, jnp.floating):
        y = y.astype(accumulator(y.dtype))
    if bias is not None:
        y += jnp.expand_dims(bias, [i for i in range(y.ndim) if i != out_spec[1]]).astype(y.dtype)
    return activate(activation, y).astype(out.dtype)
