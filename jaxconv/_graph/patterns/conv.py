"""lax's convolution with what surrounds it, through any casts that end in its own dtype:

    y = relu(lax.conv_general_dilated(jnp.pad(x, edges), w, ...) + bias + skip)

becomes one call with that padding, bias, residual and activation. Lowering hands back to XLA those
that no engine does in its own kernel.
"""

import functools
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from jaxconv._conv import api, canonical
from jaxconv._core.options import Options
from jaxconv._graph.match import readers
from jaxconv._graph.match.expressions import constant, is_maximum_with_zero
from jaxconv._graph.match.graph import Graph
from jaxconv._graph.match.jaxprs import Equation
from jaxconv._graph.match.trails import Operand, Trail
from jaxconv._graph.patterns import kernel_gradient, upsampling
from jaxconv._graph.patterns.fusion import Fusion, unless_differentiated
from jaxconv._stages.activations import Activation, activate
from jaxconv._stages.epilogue import saves_output

# The parameters of lax's equation, in the order of the function's arguments.
_CONV_PARAMS = (
    *("window_strides", "padding", "lhs_dilation", "rhs_dilation", "dimension_numbers"),
    *("feature_group_count", "batch_group_count", "precision", "preferred_element_type"),
    "out_sharding",
)


def refusal(eqn: Equation) -> str:
    """Why lax's convolution is better left as it is; empty if it is not."""
    (lhs, rhs), out = (atom.aval for atom in eqn.invars), eqn.outvars[0].aval
    if reason := canonical.refusal(lhs, rhs, eqn.params, out):
        return reason
    if out.weak_type:
        return "its result is weakly typed"
    if 0 in lhs.shape + rhs.shape + out.shape:
        return "it is empty"
    return ""


def _past_casts(source: Trail, dtype: np.dtype) -> Trail:
    """Back past what commutes with padding and repeating, and ends in the convolution's `dtype`."""
    trail = source.past_idle(onward=False)
    eqn = trail.neighbour(onward=False)
    if (
        eqn
        and eqn.primitive.name == "convert_element_type"
        and trail.dtype == source.dtype == dtype
    ):
        return trail.across(eqn, eqn.invars[0]).past_idle(onward=False)
    return trail


def _past_padding(source: Trail, params: dict[str, Any]) -> tuple[Trail, Any]:
    """Moves a pad with zeros into the convolution's padding."""
    trail = _past_casts(source, source.dtype)
    eqn = trail.neighbour(onward=False)
    if eqn is None or eqn.primitive.name != "pad" or set(params["lhs_dilation"]) != {1}:
        return source, params["padding"]
    spatial = params["dimension_numbers"].lhs_spec[2:]
    pads = dict.fromkeys(spatial, (0, 0, 0))
    for axis, config in zip(trail.view.axes, eqn.params["padding_config"], strict=True):
        if any(config):
            pads[axis] = config
    is_plain = len(pads) == len(spatial) and all(min(c) == c[2] == 0 for c in pads.values())
    if not is_plain or constant(trail.graph, eqn.invars[1]) != 0:
        return source, params["padding"]
    pairs = zip(params["padding"], pads.values(), strict=True)
    padding = tuple((int(low + more[0]), int(high + more[1])) for (low, high), more in pairs)
    return trail.across(eqn, eqn.invars[0]), padding


class _Ending(NamedTuple):
    trail: Trail
    added: dict[str, Operand]  # the bias and the residual
    activation: Activation = None
    is_maximum: bool = False  # ReLU, written with another derivative at 0


def _endings(trail: Trail, eqn: Equation, is_depthwise: bool) -> list[_Ending]:
    """Ever longer ones, from the bare convolution on."""
    dtype, channel = eqn.invars[0].aval.dtype, eqn.params["dimension_numbers"].out_spec[1]
    wanted: dict[str, Any] = {}
    if trail.dtype in (dtype, np.float32):
        wanted["bias"] = [channel], (dtype, np.float32)
    # No engine adds a residual to a depthwise or a transposed convolution.
    if not is_depthwise and set(eqn.params["lhs_dilation"]) == {1}:
        wanted["residual"] = None, (trail.dtype,)

    endings = [_Ending(trail, {})]
    for name in (*wanted, *wanted):  # in either order
        trail, added = endings[-1][:2]
        axes, dtypes = wanted[name]
        found = name not in added and trail.past("add", True, axes)
        if found and found[1].atom.aval.dtype in dtypes:
            endings.append(_Ending(found[0], added | {name: found[1]}))
    trail, added = endings[-1][:2]
    activated, activation = trail.past_activation()
    idle = trail.past_idle(onward=True)
    if activation:
        endings.append(_Ending(activated, added, activation))
    elif (last := idle.neighbour(onward=True)) and is_maximum_with_zero(idle.graph, last, idle.var):
        endings.append(_Ending(idle.across(last, last.outvars[0]), added, "relu", True))
    return endings


def _choose_ending(graph: Graph, eqn: Equation, is_depthwise: bool) -> _Ending:
    bare = Trail.start(graph, eqn.outvars[0])
    for ending in reversed(_endings(bare, eqn, is_depthwise)):
        trail = ending.trail if ending.trail.dtype == bare.dtype else ending.trail.in_16_bits(True)
        if trail.dtype != bare.dtype or trail.skips_a_rounding:
            continue
        if not ending.activation and list(ending.added) == ["bias"]:
            # The depthwise kernels also give the bias's gradient for free. Only a layer or batch
            # norm misses it, since XLA then fuses that norm's backward pass worse.
            is_better = readers.is_summed if is_depthwise else readers.xla_absorbs
            if is_better(graph, trail.var):
                continue
        return ending._replace(trail=trail)
    raise AssertionError("the bare convolution always qualifies")


def fuse(graph: Graph, eqn: Equation, options: Options) -> Fusion | None:
    (lhs, rhs), out = eqn.invars, eqn.outvars[0].aval
    if options.implementation == "xla" or out.weak_type:
        return None
    if refusal(eqn) and (options.implementation != "native" or 0 in lhs.aval.shape + out.shape):
        return None
    options = options._replace(in_model=True)
    if not refusal(eqn) and kernel_gradient.is_one(eqn):
        return kernel_gradient.fuse(eqn, options)
    source, padding = _past_padding(Trail.start(graph, lhs), eqn.params)
    params, names = eqn.params | {"padding": padding}, ("pad",) * bool(source.eqns)
    always = options.implementation == "native"
    if upsampled := upsampling.before(
        _past_casts(source, lhs.aval.dtype), rhs.aval, params, always
    ):
        source, params = upsampled.source, upsampled.rewritten(params)
    if options.note:
        options.note.fused += ("upsampling",) * bool(upsampled) + names
    features = out.shape[eqn.params["dimension_numbers"].out_spec[1]]
    is_depthwise = eqn.params["feature_group_count"] == features > 1
    result, added, activation, is_maximum = _choose_ending(
        graph, eqn.replace(params=params), is_depthwise
    )
    arguments = tuple(params[name] for name in _CONV_PARAMS)

    def call(activation: Activation, x: jax.Array, w: jax.Array, *arrays: jax.Array) -> jax.Array:
        bias, residual = map(dict(zip(added, arrays, strict=True)).get, ("bias", "residual"))
        if bias is not None:
            bias = jnp.broadcast_to(bias.reshape(-1), (features,))
        if residual is not None:
            residual = added["residual"].to_op(residual)
        if upsampled:
            x = x.reshape(upsampled.shape)
            w = upsampled.summed_taps(w, params["dimension_numbers"].rhs_spec[2:])
        x = source.view.to_op(source.named(x.astype(lhs.aval.dtype)))
        y = api.convolve(x, w, bias, arguments, activation, options, residual)
        return result.named(result.view.from_op(y) if result.eqns else y)

    def in_parts(*arrays: jax.Array) -> jax.Array:
        z = call(None, *arrays)
        return jnp.maximum(z, 0) if is_maximum else activate(activation, z)

    fused: Any = functools.partial(call, activation)
    # What a fused activation saves for its derivative has no name, so a policy would not keep it.
    saves_unnamed = saves_output(activation) or (activation and not is_depthwise)
    if is_maximum or (saves_unnamed and result.has_names):
        fused = unless_differentiated(fused, in_parts)
    inputs = [source.var, rhs, *(operand.atom for operand in added.values())]
    return Fusion(eqn, [*source.eqns, eqn, *result.eqns], inputs, [result.var], fused)
