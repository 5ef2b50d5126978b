"""Rewrites one jaxpr: lift, passes, fuse, emit."""

from collections.abc import Callable
from typing import Any

from jaxconv._graph.fuse import conv as fuse_conv
from jaxconv._graph.fuse import norm as fuse_norm
from jaxconv._graph.match.jaxprs import Equation
from jaxconv._graph.nodes import conv, norm
from jaxconv._graph.nodes.conv import Conv
from jaxconv._graph.nodes.norm import Norm
from jaxconv._graph.passes import (
    broadcasts,
    concatenation,
    gate,
    gated_norm,
    gradient_sum,
    join,
    kernel_cast,
    kernel_gradient,
    kernel_norm,
    norm_in_neighbours,
    padding,
    pooling,
    prior_activation,
    upsampling,
    written_norm,
)
from jaxconv._graph.program import Program
from jaxconv._graph.scopes import Scope

# Each group leaves a jaxpr for the next to read.
_NORMALISING = ((written_norm.lift, written_norm.mark), (concatenation.take_apart,))
# Each grows the nodes of one kind, links any of the Program's, or with None lifts new ones. An
# elementwise step goes to the first that takes it, so they come in the order of what it costs.
_PASSES: tuple[tuple[type | None, Any], ...] = (
    (None, norm.lift),
    (None, kernel_gradient.lift),
    (None, conv.lift),
    (Norm, fuse_norm.epilogue),  # Memory bounds a norm, so its steps are free.
    (Norm, fuse_norm.prologue),
    (Conv, padding.absorb),
    (Conv, padding.gather),
    (Conv, upsampling.fold),
    (Conv, upsampling.gather),
    (Conv, gate.fold),
    (Conv, kernel_cast.absorb),
    (Conv, prior_activation.before_an_epilogue),
    (Conv, fuse_conv.epilogue),
    (None, pooling.lift),  # Whether it gains depends on what is left to XLA.
    (Conv, fuse_conv.epilogue),  # for steps that XLA would have merged with what is now taken
    (Conv, prior_activation.absorb),
    (Norm, gated_norm.recompute),
    (Program, norm_in_neighbours.link),
    (Norm, gradient_sum.fork_norm),
    (Conv, gradient_sum.fork_conv),
    (Conv, join.absorb),
    (Program, kernel_norm.link),
    (None, upsampling.broadcast),
    (None, broadcasts.widen),
)


def compile_jaxpr(
    jaxpr: Any, scope: Scope, is_eager: bool, other: Callable[[Equation], Equation]
) -> Any:
    """The same object if there is nothing to change. `other` replaces what no node stands for."""
    program = Program(jaxpr, scope, is_eager)
    for group in _NORMALISING:
        for find in group:
            program.lift(find)
        program = program.written_out()
    for kind, step in _PASSES:
        if kind is Program:
            program.link(step)
        else:
            program.grow(kind, step) if kind else program.lift(step)
    return program.emit(other)
