"""lax's convolution with what surrounds it, through any casts that end in its own dtype:

    y = relu(lax.conv_general_dilated(jnp.pad(x, edges), w, ...) + bias + skip)

becomes one call with that padding, bias, residual and activation. Lowering hands back to XLA those
that no engine does in its own kernel.
"""

import dataclasses
from collections.abc import Collection
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jaxconv._conv import api, canonical
from jaxconv._core.options import Options
from jaxconv._graph.match.expressions import constant
from jaxconv._graph.match.graph import Graph
from jaxconv._graph.match.jaxprs import Atom, Equation
from jaxconv._graph.match.trails import Operand, Trail
from jaxconv._graph.patterns import (
    epilogue,
    gate,
    gradient_sum,
    kernel_gradient,
    scaling,
    upsampling,
)
from jaxconv._graph.patterns.fusion import Function, Fusion, unless_differentiated
from jaxconv._graph.scopes import Scope
from jaxconv._stages.activations import activate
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


def is_pointwise(eqn: Equation) -> bool:
    """Whether it is one matrix product at each position."""
    params, kernel = eqn.params, eqn.invars[1].aval.shape
    taps = (kernel[axis] for axis in params["dimension_numbers"].rhs_spec[2:])
    counts = params["feature_group_count"], params["batch_group_count"]
    steps = (*taps, *params["window_strides"], *params["lhs_dilation"], *counts)
    return set(steps) == {1} and not any(map(any, params["padding"])) and not refusal(eqn)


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


def is_transposed(graph: Graph, eqn: Equation, options: Options) -> bool:
    """Whether it is, or will be once it has taken in an upsampling."""
    lhs, rhs = eqn.invars
    source, padding = _past_padding(Trail.start(graph, lhs), eqn.params)
    params = eqn.params | {"padding": padding}
    found = upsampling.before(_past_casts(source, lhs.aval.dtype), rhs.aval, params, options)
    return found.is_folded if found else max(params["lhs_dilation"]) > 1


@dataclasses.dataclass(frozen=True)
class _Call:
    """Takes the arrays of `inputs`, and gives y and, if it forks, `skip`."""

    eqn: Equation  # with the padding and the dilation that are left to the op
    source: Trail
    upsampled: upsampling.Upsampling | None
    gate: Operand | None
    ending: epilogue.Ending
    options: Options
    forks: bool
    activates: bool = True  # If not, the activation follows the op in plain JAX,
    folds: bool = True  # and if not this either, so does all else.

    @property
    def inputs(self) -> list[Atom]:
        operands = [*(operand for _, operand in self.ending.steps), *filter(None, [self.gate])]
        return [self.source.var, self.eqn.invars[1], *(operand.atom for operand in operands)]

    def __call__(self, x: jax.Array, w: jax.Array, *arrays: jax.Array) -> list[jax.Array]:
        result, numbers = self.ending.trail, self.eqn.params["dimension_numbers"]
        scale, bias, residual = self.ending.operands(self.eqn, arrays[: len(self.ending.steps)])
        if self.folds and scale is not None:
            w = scaling.scaled(w, scale, numbers.rhs_spec[0])
        if self.gate:
            w = gate.kernels(self.gate.to_op(arrays[-1]), w, numbers)
        if self.folds:
            y, skip = self._convolve(x, w, bias, residual)
        else:
            y, skip = self._convolve(x, w, None, None)
            y = epilogue.applied(y, numbers.out_spec[1], scale, bias, residual)
        y = result.named(result.view.from_op(y) if result.eqns else y)
        if not self.activates:
            y = jnp.maximum(y, 0) if self.ending.is_maximum else activate(self.ending.activation, y)
        return [y, skip][: 1 + self.forks]

    def _convolve(
        self, x: jax.Array, w: jax.Array, bias: jax.Array | None, residual: jax.Array | None
    ) -> tuple[jax.Array, jax.Array]:
        params, source, dtype = self.eqn.params, self.source, self.eqn.invars[0].aval.dtype
        lhs = x.reshape(self.upsampled.shape) if self.upsampled else x
        lhs = source.view.to_op(source.named(lhs.astype(dtype)))
        if self.upsampled:
            lhs, w = self.upsampled.operands(lhs, w, params["dimension_numbers"])
        arguments = tuple(params[name] for name in _CONV_PARAMS)
        activation = self.ending.activation if self.activates else None

        def call(lhs: jax.Array, w: jax.Array, residual: jax.Array | None) -> Any:
            rest = activation, self.options, residual, self.forks
            return api.convolve(lhs, w.astype(dtype), bias, arguments, *rest)

        whole = gate.for_each_sample(call, self.eqn, self.options) if self.gate else call
        found = whole(lhs, w, residual)
        y, skip = found if self.forks else (found, None)
        return y, x if skip is None else source.view.from_op(skip)


def _differentiable(call: _Call) -> Function:
    """The call, and under differentiation as much of it as still gains."""
    ending, is_depthwise = call.ending, epilogue.is_depthwise(call.eqn)
    function: Function = call
    # What a fused activation saves for its derivative has no name, so a policy would not keep it.
    saves_unnamed = saves_output(ending.activation) or (ending.activation and not is_depthwise)
    if ending.is_maximum or (saves_unnamed and ending.trail.has_names):
        function = unless_differentiated(call, dataclasses.replace(call, activates=False))
    if not ending.multipliers:
        return function

    def is_better_apart(live: Collection[int]) -> bool:
        # A folded scale's gradient needs the kernel's. And an activation would keep a depthwise
        # convolution's backward pass off its fastest kernels.
        scale_alone = 1 not in live and any(2 + i in live for i in ending.multipliers)
        return scale_alone or is_depthwise

    options = call.options
    apart = dataclasses.replace(call, options=options.copied(), activates=False, folds=False)
    if options.note:
        options.note.fused += ("scale",)
    return unless_differentiated(function, apart, is_better_apart)


def fuse(graph: Graph, eqn: Equation, scope: Scope) -> Fusion | None:
    (lhs, rhs), out, options = eqn.invars, eqn.outvars[0].aval, scope.for_call()
    if options.implementation == "xla" or out.weak_type:
        return None
    if kernel_gradient.is_one(eqn):
        return kernel_gradient.fuse(eqn, options)
    if refusal(eqn) and (options.implementation != "native" or 0 in lhs.aval.shape + out.shape):
        return None
    source, padding = _past_padding(Trail.start(graph, lhs), eqn.params)
    params, names = eqn.params | {"padding": padding}, ("pad",) * bool(source.eqns)
    if upsampled := upsampling.before(
        _past_casts(source, lhs.aval.dtype), rhs.aval, params, options
    ):
        source, params = upsampled.source, upsampled.rewritten(params)
        names = ("upsampling",) * upsampled.is_folded + names
    gated = (
        None
        if upsampled or refusal(eqn)
        else gate.before(source, lhs.aval, rhs.aval, params, options)
    )
    if gated:
        source, names = gated[0], ("gate", *names)
    if options.note:
        options.note.fused += names
    core = eqn.replace(params=params)
    ending = epilogue.behind(graph, core, options.implementation == "native")

    forks = False
    if not refusal(eqn) and not (upsampled or gated) and gradient_sum.suits(core, source):
        shared = dataclasses.replace(source, may_cast=False).past_idle(onward=False)
        if forks := gradient_sum.pays(graph, shared.var, [eqn, *ending.trail.eqns], scope):
            source = shared
    call = _Call(core, source, upsampled, gated and gated[1], ending, options, forks)
    eqns = [*source.eqns, eqn, *ending.trail.eqns]
    fusion = Fusion(eqn, eqns, call.inputs, [ending.trail.var], _differentiable(call))
    return gradient_sum.forking(fusion) if forks else fusion
