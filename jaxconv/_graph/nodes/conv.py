"""lax's convolution, with all that the passes have given it.

Lowering hands back to XLA the stages that no engine does in its own kernel.
"""

import dataclasses
from collections.abc import Mapping, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jaxconv._arrays import Arrays, Shape
from jaxconv._conv import api, canonical
from jaxconv._conv.geometry import Geometry, modes_of
from jaxconv._core.arguments import is_static
from jaxconv._core.contexts import has_remat3
from jaxconv._core.options import Options
from jaxconv._graph.match.chains import Chain, Operand
from jaxconv._graph.match.graph import Graph
from jaxconv._graph.match.jaxprs import Atom, Equation
from jaxconv._graph.nodes.conv_stages import (
    Ending,
    Join,
    Upsampling,
    for_each_sample,
    gated_kernels,
    is_depthwise,
)
from jaxconv._graph.nodes.forks import forking
from jaxconv._graph.nodes.fusion import Function, Fusion, unless_differentiated
from jaxconv._graph.nodes.kernel_norm import KernelNorm
from jaxconv._graph.nodes.neighbours import Moments, PriorActivation, PriorNorm
from jaxconv._graph.nodes.summed_taps import summed_taps
from jaxconv._graph.scopes import Scope
from jaxconv._neighbours.rules import Neighbours
from jaxconv._norm.known_moments import over_devices
from jaxconv._sharding.types import splits_only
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
    prior: PriorActivation | PriorNorm | None = None
    moments: Moments | None = None
    join: Join | None = None
    repeated: Upsampling | None = None  # one that is gathered, where `upsampled` is folded
    kernel_norm: KernelNorm | None = None

    @property
    def dtype(self) -> np.dtype:
        return self.eqn.invars[0].aval.dtype

    @property
    def batch(self) -> int:
        return self.eqn.invars[0].aval.shape[self.params["dimension_numbers"].lhs_spec[0]]

    @property
    def operand_types(self) -> tuple[Shape, Any, Mapping[str, Any]]:
        """The input's shape, the kernel's type and the parameters of what the op will compute."""
        lhs, rhs = (atom.aval for atom in self.eqn.invars)
        if self.upsampled:
            return self.upsampled.folded_types(lhs.shape, rhs, self.params)
        shape, spatial = list(lhs.shape), self.params["dimension_numbers"].lhs_spec[2:]
        for axis, own, whole in zip(
            spatial, self.eqn.params["padding"], self.params["padding"], strict=True
        ):
            shape[axis] -= sum(whole) - sum(own)
        return tuple(shape), rhs, self.params

    def may_have_neighbours(self, graph: Graph, is_reader: bool) -> bool:
        """Whether the op gets x as it is if it `is_reader`, and gives y as it is."""
        (lhs, rhs, params), options = self.operand_types, self.scope.options
        avals = [atom.aval for atom in (*self.eqn.invars, *self.eqn.outvars)]
        is_apart = options.may_be_split or options.is_named or self.scope.is_differentiated
        has_more = self.gate or self.ending.is_maximum or "scale" in self.ending.stages
        if is_reader and (self.repeated or not self.ending.allows_a_prior(self.eqn)):
            return False
        if refusal(self.eqn) or is_apart or has_more or graph.is_eager or self.result.has_names:
            return False
        x, _, y = (spec[:1] for spec in params["dimension_numbers"])
        is_whole = splits_only(avals[0], *x) and splits_only(avals[1]) and splits_only(avals[2], *y)
        is_plain = is_static(lhs) and avals[2].dtype == self.dtype and self.dtype.itemsize <= 4
        is_dilated, is_cropped = (
            max(params["lhs_dilation"]) > 1,
            min(map(min, params["padding"])) < 0,
        )
        is_changed = (
            (is_dilated or is_cropped or not Geometry.of_lax(lhs, rhs.shape, params).is_invertible)
            if is_reader
            else is_dilated and max(params["window_strides"]) > 1
        )
        if not (is_whole and is_plain) or is_changed or params["batch_group_count"] > 1:
            return False
        return not canonical.form_of(lhs, rhs, params).rewrite

    def may_gather(self) -> bool:
        """Whether it could read other arrays in place of its source."""
        shape, rhs, params = self.operand_types
        if self.upsampled or self.repeated or self.gate or self.prior or self.forks:
            return False
        lhs, out = self.eqn.invars[0].aval.update(shape=shape), self.eqn.outvars[0].aval
        # Of a split sample, it would read only padding.
        bare = {**params, "padding_modes": ()}
        is_plain = canonical.may_gather(lhs, rhs, bare, out, self.scope.options)
        return is_plain and not canonical.form_of(shape, rhs, params).rewrite

    @property
    def result(self) -> Chain:
        return self.ending.chain

    @property
    def claims(self) -> Sequence[Equation]:
        of_kernel = self.kernel_norm.chain.eqns if self.kernel_norm else ()
        return (*(self.join or ())[:1], *of_kernel, *self.source.eqns, self.eqn, *self.result.eqns)

    @property
    def inputs(self) -> list[Atom]:
        operands = [*(operand for *_, operand in self.ending.steps), *filter(None, [self.gate])]
        x = self.prior.norm.source.var if isinstance(self.prior, PriorNorm) else self.source.var
        theirs = self.prior.atoms if self.prior else []
        if self.join:
            x, theirs = self.join.eqn.invars[1], self.join.eqn.invars[:1]
        return [x, self.kernel.var, *(operand.atom for operand in operands), *theirs]

    def fusions(self) -> Sequence[Fusion]:
        options = self.scope.for_call()._replace(has_pad=self.has_pad)
        if self.kernel.dtype != self.eqn.invars[1].aval.dtype:
            options = options._replace(wide_kernel=True)
        if options.note:
            taken = {
                "upsampling": self.upsampled or self.repeated,
                "gate": self.gate,
                "pad": self.has_pad or any(modes_of(self.params)),
            }
            options.note.fused += tuple(filter(taken.get, taken))
        made = [self.result.var, *([self.moments.var] if self.moments else [])]
        function = _activating(_Call(self, options))
        if isinstance(self.prior, PriorNorm) and not self.prior.in_training:
            function = unless_differentiated(function, _behind(self.prior, _Call(self, options)))
        if self.join and not self.join.in_training:
            function = unless_differentiated(
                function, _activating(_Call(self, options, reads_parts=False))
            )
        if self.upsampled:
            unfolded = dataclasses.replace(self, upsampled=None)
            repeated = dataclasses.replace(unfolded, repeated=self.upsampled)
            function = unless_differentiated(
                function, _activating(_Call(repeated, options, reads_parts=unfolded.may_gather()))
            )
        fusion = Fusion(self.eqn, self.claims, self.inputs, made, function)
        if self.kernel_norm:
            raw = options._replace(wide_kernel=self.kernel_norm.norm.source.dtype != self.dtype)
            fusion = self.kernel_norm.taken_into(
                fusion, lambda own: _Call(self, raw, of_kernel=own)
            )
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
    """Takes the arrays of the node's `inputs`, and gives y, any moments, and if it forks `skip`."""

    conv: Conv
    options: Options
    activates: bool = True  # If not, the activation follows the op in plain JAX.
    reads_parts: bool = True  # of a join or an upsampling. If not, it reads a copy of the whole.
    of_kernel: Arrays | None = None  # If so, it standardises w, and the op gets these too.

    def __call__(self, x: jax.Array, w: jax.Array, *arrays: jax.Array) -> list[jax.Array]:
        conv, ending, result = self.conv, self.conv.ending, self.conv.result
        w = conv.kernel.view.to_op(w)
        if conv.gate:
            w = gated_kernels(conv.gate.to_op(arrays[-1]), w, conv.params["dimension_numbers"])
        own, theirs = arrays[: len(ending.steps)], arrays[len(ending.steps) :]
        outputs = self._convolve(x, w, ending.operands(conv.eqn, own), theirs)
        y = result.named(result.view.from_op(outputs["y"]) if result.eqns else outputs["y"])
        if not self.activates:
            y = jnp.maximum(y, 0) if ending.is_maximum else activate(ending.activation, y)
        skip = conv.source.view.from_op(outputs["skip"]) if "skip" in outputs else x
        if "skip" in outputs and isinstance(conv.prior, PriorNorm):
            skip = conv.prior.as_source(skip)
        moments = [over_devices(outputs["moments"], conv.moments.axis_name)] if conv.moments else []
        return [y, *moments, *[skip] * conv.forks]

    def _convolve(
        self,
        x: jax.Array,
        w: jax.Array,
        operands: dict[str, jax.Array],
        theirs: Sequence[jax.Array],
    ) -> Arrays:
        """`theirs` ends with the prior's arrays, or the first part of a join."""
        conv = self.conv
        params, source, dtype = conv.params, conv.source, conv.dtype
        channels = conv.eqn.invars[0].aval.shape[params["dimension_numbers"].lhs_spec[1]]
        x, prior, of_prior = (
            conv.prior.applied(x, theirs, channels) if conv.prior else (x, None, {})
        )
        sources = None
        if conv.join:
            parts = {"head": theirs[-1], "x": x}
            x = jax.lax.concatenate(list(parts.values()), conv.join.eqn.params["dimension"])
            if self.reads_parts:
                sources = {n: source.view.resized(a.shape).to_op(a) for n, a in parts.items()}
        upsampling = conv.upsampled or conv.repeated
        lhs = x.reshape(upsampling.shape) if upsampling else x
        lhs = source.view.to_op(source.named(lhs.astype(dtype)))
        if conv.repeated:
            sources = {"x": lhs} if self.reads_parts else None
            spatial = params["dimension_numbers"].lhs_spec[2:]
            for axis, factor in zip(spatial, conv.repeated.factors, strict=True):
                lhs = lhs.repeat(factor, axis)
        if conv.upsampled:
            params = conv.upsampled.rewritten(params)
            taps = params["dimension_numbers"].rhs_spec[2:]
            w = summed_taps(w, conv.upsampled.factors, taps, dtype)
        arguments = tuple(params[name] for name in _CONV_PARAMS)
        activation = conv.ending.activation if self.activates else None
        bias, residual = operands.pop("bias", None), operands.pop("residual", None)
        span = conv.moments.span if conv.moments else None
        norm = conv.kernel_norm.problem if conv.kernel_norm and self.of_kernel is not None else None
        neighbours = Neighbours(prior, span, norm) if prior or span or norm else None
        of_neighbours = {**of_prior, **(self.of_kernel or {})}
        forks = conv.forks and not (
            isinstance(conv.prior, PriorNorm) and not conv.prior.in_training
        )

        def call(lhs: jax.Array, w: jax.Array, residual: jax.Array | None) -> Any:
            rest = activation, self.options, residual, forks, operands, neighbours, of_neighbours
            return api.convolve(
                lhs,
                w if self.options.wide_kernel else w.astype(dtype),
                bias,
                arguments,
                *rest,
                modes=modes_of(params),
                sources=sources,
            )

        whole = for_each_sample(call, conv.eqn, self.options) if conv.gate else call
        found = whole(lhs, w, residual)
        return found if forks or neighbours else {"y": found}


def _behind(prior: PriorNorm, call: _Call) -> Function:
    """The same call, as a norm and a convolution without it."""
    conv, own = call.conv, len(call.conv.ending.steps)
    bare = _activating(_Call(dataclasses.replace(conv, prior=None, forks=False), call.options))

    def function(x: jax.Array, w: jax.Array, *arrays: jax.Array) -> list[jax.Array]:
        result, *skip = prior.apart(x, arrays[own:], conv.forks)
        return [*bare(result, w, *arrays[:own]), *skip]

    return function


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
