"""lax's convolution, with all that the passes have given it.

Lowering hands back to XLA the stages that no engine does in its own kernel.
"""

import dataclasses
from collections.abc import Mapping, Sequence
from typing import Any

import jax
import jax.numpy as jnp

from jaxconv._conv import api, canonical
from jaxconv._core.contexts import has_remat3
from jaxconv._core.options import Options
from jaxconv._graph.match.chains import Chain, Operand
from jaxconv._graph.match.graph import Graph
from jaxconv._graph.match.jaxprs import Atom, Equation
from jaxconv._graph.nodes.conv_stages import (
    Ending,
    Upsampling,
    for_each_sample,
    gated_kernels,
    is_depthwise,
)
from jaxconv._graph.nodes.forks import forking
from jaxconv._graph.nodes.fusion import Function, Fusion, unless_differentiated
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


@dataclasses.dataclass(frozen=True)
class Conv:
    eqn: Equation
    scope: Scope
    params: Mapping[str, Any]  # the equation's, with any padding that it has taken in
    source: Chain
    kernel: Chain  # back to what the call reads. Others may read that too, so it claims nothing.
    ending: Ending
    has_pad: bool = False
    upsampled: Upsampling | None = None
    gate: Operand | None = None
    forks: bool = False

    @property
    def result(self) -> Chain:
        return self.ending.chain

    @property
    def claims(self) -> Sequence[Equation]:
        return (*self.source.eqns, self.eqn, *self.result.eqns)

    @property
    def inputs(self) -> list[Atom]:
        operands = [*(operand for *_, operand in self.ending.steps), *filter(None, [self.gate])]
        return [self.source.var, self.kernel.var, *(operand.atom for operand in operands)]

    def fusions(self) -> Sequence[Fusion]:
        options = self.scope.for_call()._replace(has_pad=self.has_pad)
        is_folded = self.upsampled and self.upsampled.is_folded
        if self.kernel.dtype != self.eqn.invars[1].aval.dtype:
            # Summed taps' gradients are added up again, and may cancel.
            options = options._replace(wide_kernel="needed" if is_folded else "allowed")
        if options.note:
            taken = {"upsampling": is_folded, "gate": self.gate, "pad": self.has_pad}
            options.note.fused += tuple(filter(taken.get, taken))
        function = _activating(_Call(self, options))
        fusion = Fusion(self.eqn, self.claims, self.inputs, [self.result.var], function)
        return [forking(fusion) if self.forks else fusion]


def lift(graph: Graph, eqn: Equation, scope: Scope) -> Conv | None:
    if eqn.primitive is not jax.lax.conv_general_dilated_p:
        return None
    lhs, out, scope = eqn.invars[0], eqn.outvars[0], scope.of(eqn)
    implementation, is_empty = scope.options.implementation, 0 in lhs.aval.shape + out.aval.shape
    if implementation == "xla" or out.aval.weak_type:
        return None
    if refusal(eqn) and (implementation != "native" or is_empty):
        return None
    source, kernel, result = (Chain.start(graph, atom) for atom in (*eqn.invars, out))
    return Conv(eqn, scope, eqn.params, source, kernel, Ending(result))


@dataclasses.dataclass(frozen=True)
class _Call:
    """Takes the arrays of the node's `inputs`, and gives y and, if it forks, `skip`."""

    conv: Conv
    options: Options
    activates: bool = True  # If not, the activation follows the op in plain JAX.

    def __call__(self, x: jax.Array, w: jax.Array, *arrays: jax.Array) -> list[jax.Array]:
        conv, ending, result = self.conv, self.conv.ending, self.conv.result
        w = conv.kernel.view.to_op(w)
        if conv.gate:
            w = gated_kernels(conv.gate.to_op(arrays[-1]), w, conv.params["dimension_numbers"])
        y, skip = self._convolve(x, w, ending.operands(conv.eqn, arrays[: len(ending.steps)]))
        y = result.named(result.view.from_op(y) if result.eqns else y)
        if not self.activates:
            y = jnp.maximum(y, 0) if ending.is_maximum else activate(ending.activation, y)
        return [y, skip][: 1 + conv.forks]

    def _convolve(
        self, x: jax.Array, w: jax.Array, operands: dict[str, jax.Array]
    ) -> tuple[jax.Array, jax.Array]:
        conv = self.conv
        params, source, dtype = conv.params, conv.source, conv.eqn.invars[0].aval.dtype
        lhs = x.reshape(conv.upsampled.shape) if conv.upsampled else x
        lhs = source.view.to_op(source.named(lhs.astype(dtype)))
        if conv.upsampled:
            params = conv.upsampled.rewritten(params)
            lhs, w = conv.upsampled.operands(lhs, w, params["dimension_numbers"])
        arguments = tuple(params[name] for name in _CONV_PARAMS)
        activation = conv.ending.activation if self.activates else None
        bias, residual = operands.pop("bias", None), operands.pop("residual", None)

        def call(lhs: jax.Array, w: jax.Array, residual: jax.Array | None) -> Any:
            rest = activation, self.options, residual, conv.forks, operands
            return api.convolve(
                lhs, w if self.options.wide_kernel else w.astype(dtype), bias, arguments, *rest
            )

        whole = for_each_sample(call, conv.eqn, self.options) if conv.gate else call
        found = whole(lhs, w, residual)
        y, skip = found if conv.forks else (found, None)
        return y, x if skip is None else source.view.from_op(skip)


def _activating(call: _Call) -> Function:
    """The call, which under differentiation may leave its activation to XLA."""
    ending = call.conv.ending
    # What a fused activation saves for its derivative has no name, so a policy would not keep it.
    saves_unnamed = saves_output(ending.activation) or (
        ending.activation and not is_depthwise(call.conv.eqn)
    )
    if has_remat3() and (ending.chain.has_names or call.options.is_named):
        return dataclasses.replace(call, activates=False)  # A custom rule would hide the name.
    if ending.is_maximum or (saves_unnamed and ending.chain.has_names):
        return unless_differentiated(call, dataclasses.replace(call, activates=False))
    return call
