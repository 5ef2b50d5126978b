"""lax's convolution with what surrounds it, through any casts that end in its own dtype:

    y = relu(lax.conv_general_dilated(jnp.pad(x, edges), w, ...) + bias + skip)

becomes one call with that padding, bias, residual and activation. Lowering hands back to XLA those
that no engine does in its own kernel.
"""

import dataclasses
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jaxconv._conv import api, canonical
from jaxconv._core.contexts import has_remat3
from jaxconv._core.options import Options
from jaxconv._graph.match.chains import Chain, Operand
from jaxconv._graph.match.expressions import constant
from jaxconv._graph.match.graph import Graph
from jaxconv._graph.match.jaxprs import Atom, Equation
from jaxconv._graph.patterns import (
    epilogue,
    gate,
    gradient_sum,
    kernel_gradient,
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


def _past_casts(source: Chain, dtype: np.dtype) -> Chain:
    """Back past what commutes with padding and repeating, and ends in the convolution's `dtype`."""
    chain = source.past_idle(onward=False)
    eqn = chain.neighbour(onward=False)
    if (
        eqn
        and eqn.primitive.name == "convert_element_type"
        and chain.dtype == source.dtype == dtype
    ):
        return chain.across(eqn, eqn.invars[0]).past_idle(onward=False)
    return chain


def _past_padding(source: Chain, params: dict[str, Any]) -> tuple[Chain, Any]:
    """Moves a pad with zeros into the convolution's padding."""
    chain = _past_casts(source, source.dtype)
    eqn = chain.neighbour(onward=False)
    if eqn is None or eqn.primitive.name != "pad" or set(params["lhs_dilation"]) != {1}:
        return source, params["padding"]
    spatial = params["dimension_numbers"].lhs_spec[2:]
    pads = dict.fromkeys(spatial, (0, 0, 0))
    for axis, config in zip(chain.view.axes, eqn.params["padding_config"], strict=True):
        if any(config):
            pads[axis] = config
    is_plain = len(pads) == len(spatial) and all(min(c) == c[2] == 0 for c in pads.values())
    if not is_plain or constant(chain.graph, eqn.invars[1]) != 0:
        return source, params["padding"]
    pairs = zip(params["padding"], pads.values(), strict=True)
    padding = tuple((int(low + more[0]), int(high + more[1])) for (low, high), more in pairs)
    return chain.across(eqn, eqn.invars[0]), padding


@dataclasses.dataclass(frozen=True)
class _Call:
    """Takes the arrays of `inputs`, and gives y and, if it forks, `skip`."""

    eqn: Equation  # with the padding that it has taken in
    source: Chain
    upsampled: upsampling.Upsampling | None
    gate: Operand | None
    ending: epilogue.Ending
    options: Options
    forks: bool
    activates: bool = True  # If not, the activation follows the op in plain JAX.

    @property
    def inputs(self) -> list[Atom]:
        operands = [*(operand for *_, operand in self.ending.steps), *filter(None, [self.gate])]
        kernel = self.upsampled.kernel.var if self.upsampled else self.eqn.invars[1]
        return [self.source.var, kernel, *(operand.atom for operand in operands)]

    def __call__(self, x: jax.Array, w: jax.Array, *arrays: jax.Array) -> list[jax.Array]:
        result, numbers = self.ending.chain, self.eqn.params["dimension_numbers"]
        if self.gate:
            w = gate.kernels(self.gate.to_op(arrays[-1]), w, numbers)
        y, skip = self._convolve(
            x, w, self.ending.operands(self.eqn, arrays[: len(self.ending.steps)])
        )
        y = result.named(result.view.from_op(y) if result.eqns else y)
        if not self.activates:
            y = jnp.maximum(y, 0) if self.ending.is_maximum else activate(self.ending.activation, y)
        return [y, skip][: 1 + self.forks]

    def _convolve(
        self, x: jax.Array, w: jax.Array, operands: dict[str, jax.Array]
    ) -> tuple[jax.Array, jax.Array]:
        params, source, dtype = self.eqn.params, self.source, self.eqn.invars[0].aval.dtype
        lhs = x.reshape(self.upsampled.shape) if self.upsampled else x
        lhs = source.view.to_op(source.named(lhs.astype(dtype)))
        if self.upsampled:
            params = self.upsampled.rewritten(params)
            lhs, w = self.upsampled.operands(lhs, w, params["dimension_numbers"])
        arguments = tuple(params[name] for name in _CONV_PARAMS)
        activation = self.ending.activation if self.activates else None
        bias, residual = operands.pop("bias", None), operands.pop("residual", None)

        def call(lhs: jax.Array, w: jax.Array, residual: jax.Array | None) -> Any:
            rest = activation, self.options, residual, self.forks, operands
            return api.convolve(lhs, w.astype(dtype), bias, arguments, *rest)

        whole = gate.for_each_sample(call, self.eqn, self.options) if self.gate else call
        found = whole(lhs, w, residual)
        y, skip = found if self.forks else (found, None)
        return y, x if skip is None else source.view.from_op(skip)


def _activating(call: _Call) -> Function:
    """The call, which under differentiation may leave its activation to XLA."""
    ending, is_depthwise = call.ending, epilogue.is_depthwise(call.eqn)
    # What a fused activation saves for its derivative has no name, so a policy would not keep it.
    saves_unnamed = saves_output(ending.activation) or (ending.activation and not is_depthwise)
    if has_remat3() and (ending.chain.has_names or call.options.is_named):
        return dataclasses.replace(call, activates=False)  # A custom rule would hide the name.
    if ending.is_maximum or (saves_unnamed and ending.chain.has_names):
        return unless_differentiated(call, dataclasses.replace(call, activates=False))
    return call


def _differentiable(call: _Call) -> Function:
    """In 16 bits, the summed taps' gradients would be rounded before they are added up again."""
    upsampled, options = call.upsampled, call.options
    if upsampled and upsampled.is_folded and call.eqn.invars[1].aval.dtype.itemsize == 2:
        plain = upsampled._replace(is_folded=False)
        apart = dataclasses.replace(call, upsampled=plain, options=options.copied())
        function = unless_differentiated(
            _activating(call), _activating(apart), lambda live: 1 in live
        )
    else:
        function = _activating(call)
    if options.note and upsampled and upsampled.is_folded:
        options.note.fused = ("upsampling", *options.note.fused)
    return function


def fuse(graph: Graph, eqn: Equation, scope: Scope) -> Fusion | None:
    (lhs, rhs), out, options = eqn.invars, eqn.outvars[0].aval, scope.for_call()
    if options.implementation == "xla" or out.weak_type:
        return None
    if kernel_gradient.is_one(eqn):
        return kernel_gradient.fuse(eqn, options)
    if refusal(eqn) and (options.implementation != "native" or 0 in lhs.aval.shape + out.shape):
        return None
    source, padding = _past_padding(Chain.start(graph, lhs), eqn.params)
    params, names = eqn.params | {"padding": padding}, ("pad",) * bool(source.eqns)
    options = options._replace(has_pad=bool(source.eqns))
    if upsampled := upsampling.before(_past_casts(source, lhs.aval.dtype), rhs, params, options):
        source = upsampled.source
    gated = (
        None if upsampled or refusal(eqn) else gate.before(source, lhs.aval, rhs, params, options)
    )
    if gated:
        source, names = gated[0], ("gate", *names)
    if options.note:
        options.note.fused += names
    core = eqn.replace(params=params)
    dilated = eqn.replace(params=upsampled.rewritten(params)) if upsampled else core
    ending = epilogue.behind(graph, dilated, options)

    forks = False
    is_plain = not (refusal(eqn) or upsampled or gated or "scale" in ending.stages)
    if is_plain and gradient_sum.suits(core, source):
        shared = dataclasses.replace(source, may_cast=False).past_idle(onward=False)
        if forks := gradient_sum.pays(graph, shared.var, [eqn, *ending.chain.eqns], scope):
            source = shared
    call = _Call(core, source, upsampled, gated and gated[1], ending, options, forks)
    eqns = [*source.eqns, eqn, *ending.chain.eqns]
    fusion = Fusion(eqn, eqns, call.inputs, [ending.chain.var], _differentiable(call))
    return gradient_sum.forking(fusion) if forks else fusion
