"""The patterns around a convolution and a group norm, and the single calls that replace them."""

import dataclasses
import functools
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax.extend.core import Var

from jaxconv._conv import api, canonical
from jaxconv._core import derivatives
from jaxconv._core.options import current_options
from jaxconv._core.problem import Arrays, accumulator
from jaxconv._graph.expressions import constant
from jaxconv._graph.jaxprs import Atom, Equation, Graph
from jaxconv._graph.trails import Operand, Trail
from jaxconv._norm.problem import NormProblem
from jaxconv._norm.rules import GROUP_NORM

# The parameters of lax's equation, in the order of the function's arguments.
_CONV_PARAMS = (
    *("window_strides", "padding", "lhs_dilation", "rhs_dilation", "dimension_numbers"),
    *("feature_group_count", "batch_group_count", "precision", "preferred_element_type"),
    "out_sharding",
)
# How a residual, a gate or an activation that the kernels lack, such as a leaky ReLU, begins.
_ELEMENTWISE = ("add", "mul", "ge", "gt", "select_n")


class Fusion(NamedTuple):
    """`function` of `inputs` gives `output`, in place of `eqns`."""

    op: Equation
    eqns: Sequence[Equation]
    inputs: Sequence[Atom]
    output: Var
    function: Callable[..., jax.Array]


def conv_refusal(eqn: Equation) -> str:
    """Why lax's convolution is better left as it is; empty if it is not."""
    (lhs, rhs), out = (atom.aval for atom in eqn.invars), eqn.outvars[0].aval
    if reason := canonical.refusal(lhs, rhs, eqn.params, out):
        return reason
    lhs_spec, rhs_spec, out_spec = eqn.params["dimension_numbers"]
    is_wide = any(
        rhs.shape[i] > out.shape[j] for i, j in zip(rhs_spec[2:], out_spec[2:], strict=True)
    )
    if lhs_spec[1] == 0 and is_wide:
        return "it is the kernel gradient of a lax convolution; accelerate the loss, then take grad"
    return ""


def _past_padding(source: Trail, params: dict[str, Any]) -> tuple[Trail, Any]:
    """Moves a pad with zeros into the convolution's padding."""
    trail = source.past_layout(onward=False)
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


def _is_summed(graph: Graph, var: Var) -> bool:
    return any(
        user.primitive.name == "reduce_sum"
        or (user.primitive.name == "convert_element_type" and _is_summed(graph, user.outvars[0]))
        for user in graph.users(var)
        if user
    )


def _xla_adds_bias_better(biased: Trail, is_depthwise: bool) -> bool:
    biased = biased.past_layout(onward=True)
    # A layer or batch norm follows. Without the bias's gradient, XLA fuses its backward pass worse.
    if _is_summed(biased.graph, biased.var):
        return True
    # cuDNN's bias is a pass of its own, and XLA has one to make anyway.
    users = biased.graph.users(biased.var)
    return not is_depthwise and all(
        user and user not in biased.graph.taken and user.primitive.name in _ELEMENTWISE
        for user in users
    )


def fuse_conv(graph: Graph, eqn: Equation) -> Fusion | None:
    """pad, lax's convolution, bias, activation."""
    (lhs, rhs), options = eqn.invars, current_options()
    refused = conv_refusal(eqn)
    if eqn.outvars[0].aval.weak_type or (refused and options.implementation != "native"):
        return None
    source, padding = _past_padding(Trail.start(graph, lhs), eqn.params)
    if source.eqns and options.note:
        options.note.fused += ("pad",)

    bare = result = Trail.start(graph, eqn.outvars[0])
    channel = eqn.params["dimension_numbers"].out_spec[1]
    features, biases = bare.var.aval.shape[channel], []
    if bare.var.aval.dtype in (lhs.aval.dtype, np.float32) and (
        found := bare.past("add", True, [channel])
    ):
        result, biases = found[0], [found[1]]
    result, activation = result.past_activation()
    if not activation and _xla_adds_bias_better(
        result, eqn.params["feature_group_count"] == features
    ):
        result, biases = bare, []

    def fused(x: jax.Array, w: jax.Array, bias: Any = None) -> jax.Array:
        if biases:
            bias = jnp.broadcast_to(bias.reshape(-1), (features,))
        arguments = tuple((eqn.params | {"padding": padding})[name] for name in _CONV_PARAMS)
        y = api.convolve(
            source.view.to_op(x), w, bias, arguments, activation, options._replace(in_model=True)
        )
        return result.view.from_op(y) if result.eqns else y

    inputs = [source.var, rhs, *(bias.atom for bias in biases)]
    return Fusion(eqn, [*source.eqns, eqn, *result.eqns], inputs, result.var, fused)


_apply_norm = jax.jit(functools.partial(derivatives.apply, GROUP_NORM), static_argnums=0)


def fuse_norm(graph: Graph, eqn: Equation) -> Fusion:
    """Adds to the input, jaxconv's group norm, FiLM, a residual, activation."""
    problem: NormProblem = eqn.params["problem"]
    given = dict(zip(eqn.params["operands"], eqn.invars, strict=True))
    rank, batch = given["x"].aval.ndim, len(problem.batch_shape("x", given["x"].aval))
    channel = rank - 1 if problem.channels_last else batch
    parameter_axes = [*range(batch), channel]

    # Each step names the input that an operand goes into.
    steps: list[tuple[str, Operand]] = []
    source, result = Trail.start(graph, given["x"]), Trail.start(graph, eqn.outvars[0])
    while found := source.past("add", False, parameter_axes):
        source = found[0]
        steps.append(("input_bias", found[1]))

    def take(name: str, primitive: str, axes: list[int] | None) -> bool:
        nonlocal result
        if found := result.past(primitive, True, axes):
            result = found[0]
            steps.append((name, found[1]))
        return bool(found)

    activation = problem.activation
    if not activation and "residual" not in given:
        while take("scale", "mul", parameter_axes) or take("bias", "add", parameter_axes):
            pass
        take("residual", "add", None)
    if not activation:
        result, activation = result.past_activation()
    if problem.options.note and {"scale", "bias"} & dict(steps).keys():
        problem.options.note.fused += ("film",)

    def as_parameter(array: jax.Array) -> jax.Array:
        array = jax.lax.squeeze(array, [i for i in range(rank) if i not in parameter_axes])
        wide = array.astype(accumulator(problem.dtype))
        return jnp.broadcast_to(wide, (*wide.shape[:-1], problem.channels))

    def fused(*arrays: jax.Array) -> jax.Array:
        inputs = dict(zip(given, arrays, strict=False))
        inputs["x"] = source.view.to_op(inputs["x"])
        for (name, operand), array in zip(steps, arrays[len(given) :], strict=True):
            array = operand.to_op(array)
            inputs |= _merged(inputs, name, array if name == "residual" else as_parameter(array))
        types = tuple((name, array.dtype) for name, array in inputs.items())
        y = _apply_norm(dataclasses.replace(problem, inputs=types, activation=activation), inputs)
        return result.view.from_op(y) if result.eqns else y

    atoms = [*(given | {"x": source.var}).values(), *(operand.atom for _, operand in steps)]
    return Fusion(eqn, [*source.eqns, eqn, *result.eqns], atoms, result.var, fused)


def _merged(inputs: Arrays, name: str, value: jax.Array) -> Arrays:
    """The inputs that change when the norm's result is scaled, or something is added."""

    def old(name: str) -> jax.Array:
        return inputs[name].astype(value.dtype)

    if name == "scale":
        return {name: value} | {key: old(key) * value for key in ("scale", "bias") if key in inputs}
    return {name: old(name) + value if name in inputs else value}
