"""The public convolutions. lax itself checks their arguments, so mistakes raise what lax raises."""

import functools
from collections.abc import Callable, Sequence
from typing import Any, Literal, Protocol, get_args

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.typing import ArrayLike, DTypeLike

from jaxconv._arrays import Arrays
from jaxconv._conv import canonical, rewrites
from jaxconv._conv.geometry import Mode
from jaxconv._conv.kernels import swap_channels
from jaxconv._core.arguments import as_array, check_parameter, hashable
from jaxconv._core.contexts import own_settings
from jaxconv._core.lowering import refuse
from jaxconv._core.options import Options, current_options
from jaxconv._stages.activations import Activation, AnyActivation, check_activation

Padding = str | Sequence[tuple[int, int]]
PaddingMode = Literal["zeros", "wrap", "reflect", "edge"]
DimensionNumbers = tuple[str, str, str] | lax.ConvDimensionNumbers | None


class Neighbours(Protocol):
    @property
    def adds_to_dx(self) -> bool: ...

    def apply(self, conv: rewrites.Conv, arrays: Arrays) -> Arrays: ...


def conv_general_dilated(
    lhs: ArrayLike,
    rhs: ArrayLike,
    window_strides: Sequence[int],
    padding: Padding,
    lhs_dilation: Sequence[int] | None = None,
    rhs_dilation: Sequence[int] | None = None,
    dimension_numbers: DimensionNumbers = None,
    feature_group_count: int = 1,
    batch_group_count: int = 1,
    precision: lax.PrecisionLike = None,
    preferred_element_type: DTypeLike | None = None,
    out_sharding: jax.NamedSharding | jax.P | None = None,
    *,
    bias: ArrayLike | None = None,
    activation: Activation = None,
    padding_mode: PaddingMode = "zeros",
) -> jax.Array:
    """Computes `activation(jax.lax.conv_general_dilated(...) + bias)`.

    Products are summed in float32. On a GPU, float32 operands may be rounded to TF32 unless
    `precision`, or `jax.default_matmul_precision`, is `"highest"`.

    Args:
      bias: of shape `(out_features,)`, in the dtype of `lhs` or float32.
      activation: `None`, or a name such as `"relu"`, `"silu"` or `"gelu"`; docs/api.md lists them.
      padding_mode: what the padding holds: `"zeros"`, or as in `jnp.pad`, `"wrap"`, `"reflect"` or
        `"edge"`.

    The other arguments and the result are those of `jax.lax.conv_general_dilated`.
    """
    check_activation(activation)
    window = hashable((window_strides, padding, lhs_dilation, rhs_dilation, dimension_numbers))
    rest = hashable((feature_group_count, batch_group_count, precision))
    arguments = (*window, *rest, preferred_element_type, out_sharding)
    if not isinstance(padding_mode, str) or padding_mode not in get_args(PaddingMode):
        raise ValueError(
            f"padding_mode must be one of {get_args(PaddingMode)}, got {padding_mode!r}"
        )
    if padding_mode != "zeros":
        return _convolve_padded(
            lhs, rhs, bias, arguments, activation, current_options(), padding_mode
        )
    return convolve(lhs, rhs, bias, arguments, activation, current_options())


def conv(
    lhs: ArrayLike,
    rhs: ArrayLike,
    window_strides: Sequence[int],
    padding: str,
    precision: lax.PrecisionLike = None,
    preferred_element_type: DTypeLike | None = None,
    *,
    bias: ArrayLike | None = None,
    activation: Activation = None,
) -> jax.Array:
    """`jax.lax.conv`, with `bias` and `activation` as in `conv_general_dilated`."""
    window = (window_strides, padding, None, None, precision, preferred_element_type)
    return conv_with_general_padding(lhs, rhs, *window, bias=bias, activation=activation)


def conv_with_general_padding(
    lhs: ArrayLike,
    rhs: ArrayLike,
    window_strides: Sequence[int],
    padding: Padding,
    lhs_dilation: Sequence[int] | None,
    rhs_dilation: Sequence[int] | None,
    precision: lax.PrecisionLike = None,
    preferred_element_type: DTypeLike | None = None,
    *,
    bias: ArrayLike | None = None,
    activation: Activation = None,
) -> jax.Array:
    """`jax.lax.conv_with_general_padding`, with the extras of `conv_general_dilated`."""
    window = (window_strides, padding, lhs_dilation, rhs_dilation, None, 1, 1, precision)
    dtype = preferred_element_type
    return conv_general_dilated(lhs, rhs, *window, dtype, bias=bias, activation=activation)


def conv_transpose(
    lhs: ArrayLike,
    rhs: ArrayLike,
    strides: Sequence[int],
    padding: Padding,
    rhs_dilation: Sequence[int] | None = None,
    dimension_numbers: DimensionNumbers = None,
    transpose_kernel: bool = False,
    precision: lax.PrecisionLike = None,
    preferred_element_type: DTypeLike | None = None,
    use_consistent_padding: bool = False,
    *,
    feature_group_count: int = 1,
    output_padding: int | Sequence[int] = 0,
    bias: ArrayLike | None = None,
    activation: Activation = None,
) -> jax.Array:
    """`jax.lax.conv_transpose`, with `bias` and `activation` as in `conv_general_dilated`.

    Args:
      feature_group_count: the kernel's input axis then has one group's channels, as in
        `conv_general_dilated`. With `transpose_kernel`, it is the kernel of the grouped convolution
        that this one transposes.
      output_padding: more output positions at the end of each spatial axis, or of all.
    """
    check_activation(activation)
    window = hashable(
        (strides, padding, rhs_dilation, dimension_numbers, transpose_kernel, precision)
    )
    extras = hashable((use_consistent_padding, feature_group_count, output_padding))
    return _conv_transpose(
        lhs, rhs, bias, *window, preferred_element_type, *extras, activation, current_options()
    )


def _lax_equation(function: Callable[..., jax.Array], lhs: Any, rhs: Any) -> tuple[Any, Any]:
    """The parameters and the result type of the convolution that `function` makes."""
    traced = jax.make_jaxpr(function)(lhs, rhs)
    return traced.eqns[-1].params, traced.out_avals[0]


@functools.partial(jax.jit, static_argnums=(3, 4, 5, 7, 9), static_argnames="modes")
def convolve(
    lhs: Any,
    rhs: Any,
    bias: Any,
    arguments: tuple[Any, ...],
    activation: AnyActivation,
    options: Options,
    residual: jax.Array | None = None,
    forks: bool = False,
    parameters: Arrays | None = None,
    neighbours: Neighbours | None = None,
    theirs: Arrays | None = None,
    *,
    modes: tuple[Mode, ...] = (),
    sources: Arrays | None = None,
) -> Any:
    """`arguments` are those of lax's function that follow the arrays.

    A `residual` has the result's type, and needs an input that is not dilated. `parameters` has
    the epilogue's offset, scale and coefficients. `neighbours` applies another op, which also takes
    the arrays `theirs`. With that or `forks`, the outputs come by name. They lack `skip` if forking
    gains nothing.

    `sources` are read in place of `lhs`: an `x` that it repeats, or one that it joins behind a
    `head`. Those and the padding's `modes` need `canonical.may_gather`.
    """
    lhs, rhs = as_array("lhs", lhs), as_array("rhs", rhs)
    stored, rhs = rhs, rhs.astype(lhs.dtype) if options.wide_kernel else rhs
    params, out = _lax_equation(lambda x, w: lax.conv_general_dilated(x, w, *arguments), lhs, rhs)
    if options.note:
        options.note.shapes = lhs.shape, rhs.shape, out.shape
    is_float = jnp.issubdtype(out.dtype, jnp.floating)
    if bias is not None:
        features = out.shape[params["dimension_numbers"].out_spec[1]]
        bias = check_parameter("bias", bias, [(features,)], lhs.dtype if is_float else out.dtype)
        if bias.dtype != out.dtype and not jnp.issubdtype(out.dtype, jnp.inexact):
            raise TypeError(f"bias must have the result's dtype {out.dtype}, got {bias.dtype}")
    if activation and not is_float and not (activation == "relu" and out.dtype.kind in "iu"):
        raise TypeError(f"activation={activation!r} needs a float result, got {out.dtype}")
    canonical.check_window(params)
    per_channel = {**(parameters or {}), **({} if bias is None else {"bias": bias})}
    reason = canonical.refusal(jax.typeof(lhs), jax.typeof(rhs), params, out)
    if reason and options.implementation == "native":
        raise refuse("convolution", reason)
    with own_settings():
        if reason or options.implementation == "xla" or 0 in lhs.shape + rhs.shape + out.shape:
            y = canonical.through_lax(lhs, rhs, per_channel, residual, params, out, activation)
            return {"y": y} if forks else y
        params = {**params, "padding_modes": modes}
        call = canonical.from_lax(
            lhs, stored, per_channel, residual, params, out, activation, options
        )
        dilation, others = tuple(map(int, params["lhs_dilation"])), dict(theirs or {})
        if sources:
            order = canonical.channels_last(params["dimension_numbers"].lhs_spec)
            others |= {n: a.transpose(order).astype(call.x.dtype) for n, a in sources.items()}
            call = call.gathering(others["x"], others.get("head"))
        if forks and ((neighbours and neighbours.adds_to_dx) or rewrites.may_fork(call, dilation)):
            call = call.forking()
        if neighbours:
            outputs = dict(neighbours.apply(call.with_input_dilation(dilation), others))
        elif call.problem.forks or sources:
            outputs = dict(rewrites.outputs_of(call, others=others))
        else:
            outputs = {"y": rewrites.convolve(call, dilation)}
        outputs["y"] = canonical.to_lax(outputs["y"], params, out)
        if "skip" in outputs:
            outputs["skip"] = canonical.in_layout(
                outputs["skip"], params["dimension_numbers"].lhs_spec
            )
        return outputs if forks or neighbours else outputs["y"]


@functools.partial(jax.jit, static_argnums=range(3, 7))
def _convolve_padded(
    lhs: Any,
    rhs: Any,
    bias: Any,
    arguments: tuple[Any, ...],
    activation: Activation,
    options: Options,
    mode: PaddingMode,
) -> jax.Array:
    lhs, rhs = as_array("lhs", lhs), as_array("rhs", rhs)
    params, out = _lax_equation(lambda x, w: lax.conv_general_dilated(x, w, *arguments), lhs, rhs)
    canonical.check_window(params)
    if max(params["lhs_dilation"], default=1) > 1:
        raise ValueError(
            f"padding_mode={mode!r} takes no lhs_dilation, got {params['lhs_dilation']}"
        )
    modes = tuple(Mode[mode] if any(pair) else Mode.zeros for pair in params["padding"])
    types = jax.typeof(lhs), jax.typeof(rhs), {**params, "padding_modes": modes}, out
    if canonical.gathers_padding(*types, options):
        return convolve(lhs, rhs, bias, arguments, activation, options, modes=modes)
    widths, crops = [(0, 0)] * lhs.ndim, []
    for axis, (low, high) in zip(
        params["dimension_numbers"].lhs_spec[2:], params["padding"], strict=True
    ):
        widths[axis] = max(low, 0), max(high, 0)
        crops.append((min(low, 0), min(high, 0)))
    strides, _, *rest = arguments
    return convolve(
        jnp.pad(lhs, widths, mode), rhs, bias, (strides, tuple(crops), *rest), activation, options
    )


@functools.partial(jax.jit, static_argnums=range(3, 15))
def _conv_transpose(
    lhs: Any,
    rhs: Any,
    bias: Any,
    strides: tuple[int, ...],
    padding: Padding,
    dilation: tuple[int, ...] | None,
    numbers: DimensionNumbers,
    transpose_kernel: bool,
    precision: lax.PrecisionLike,
    dtype: DTypeLike | None,
    consistent: bool,
    groups: int,
    output_padding: int | tuple[int, ...],
    activation: Activation,
    options: Options,
) -> jax.Array:
    lhs, rhs = as_array("lhs", lhs), as_array("rhs", rhs)
    if not isinstance(groups, int | np.integer) or groups < 1:
        raise ValueError(f"feature_group_count must be a positive integer, got {groups!r}")

    def without_channels(x: jax.Array, w: jax.Array) -> jax.Array:
        return lax.conv_transpose(
            x, w, strides, padding, dilation, numbers, use_consistent_padding=consistent
        )

    # lax works out the padding. It knows no groups, so it is shown a single channel.
    params, _ = _lax_equation(without_channels, *_single_channel(lhs, rhs, numbers))
    more = _output_padding(output_padding, lhs.ndim - 2)
    pads = tuple((low, high + n) for (low, high), n in zip(params["padding"], more, strict=True))
    if transpose_kernel:
        out_axis, in_axis, *taps = params["dimension_numbers"].rhs_spec
        if rhs.shape[out_axis] % groups:
            raise ValueError(
                f"feature_group_count must divide the kernel's {rhs.shape[out_axis]} output"
                f" features, got {groups}"
            )
        order = (*taps, in_axis, out_axis)
        rhs = swap_channels(rhs.transpose(order), groups).transpose(np.argsort(order))
    window = (params["window_strides"], pads, strides, dilation, params["dimension_numbers"])
    return convolve(lhs, rhs, bias, (*window, groups, 1, precision, dtype), activation, options)


def _single_channel(lhs: jax.Array, rhs: jax.Array, numbers: DimensionNumbers) -> list[Any]:
    axes: list[Sequence[int]] = [[lhs.ndim - 1], [rhs.ndim - 2, rhs.ndim - 1]]
    if numbers is not None and lhs.ndim == rhs.ndim:
        lhs_spec, rhs_spec, _ = lax.conv_dimension_numbers(lhs.shape, rhs.shape, numbers)
        axes = [lhs_spec[1:2], rhs_spec[:2]]
    return [
        jax.ShapeDtypeStruct(
            [1 if i in channels else n for i, n in enumerate(array.shape)], np.float32
        )
        for array, channels in zip((lhs, rhs), axes, strict=True)
    ]


def _output_padding(value: Any, rank: int) -> tuple[int, ...]:
    each = value if isinstance(value, tuple) else (value,) * rank
    if len(each) != rank or not all(isinstance(n, int | np.integer) and n >= 0 for n in each):
        raise ValueError(f"output_padding must be one or {rank} integers from 0 up, got {value!r}")
    return each
