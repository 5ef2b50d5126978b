"""Whether a convolution gains by its neighbours' work: in training, unless inference is named."""

import dataclasses
import functools
import math
from typing import Any, NamedTuple

import jax
import numpy as np

from jaxconv._arrays import Y_ALONE, Results
from jaxconv._conv import canonical
from jaxconv._conv.rules import CONVOLUTION
from jaxconv._graph import costs
from jaxconv._graph.nodes.conv import Conv
from jaxconv._graph.nodes.neighbours import PriorActivation, PriorNorm
from jaxconv._graph.nodes.norm import Norm
from jaxconv._neighbours import steps
from jaxconv._neighbours.call import CallProblem
from jaxconv._neighbours.problem import PRIOR, Prior, Span, recast, span_of, summed_axes
from jaxconv._norm import known_moments
from jaxconv._norm.problem import NormProblem
from jaxconv._norm.rules import NORM
from jaxconv._stages import prologue
from jaxconv._stages.epilogue import saves_output
from jaxconv._stages.expression import Expression

_FLOAT32 = np.dtype(np.float32)
_SMALL_KERNELS = 3  # in which XLA goes from a norm's sums to its coefficients
_MOST_LOST_IN_INFERENCE = 0.03  # of a convolution's time, for a gain in training


def _problem(conv: Conv, prior: Prior | None, inputs: tuple[str, ...] = ()) -> CallProblem:
    """With what matters of its epilogue."""
    lhs, rhs, params = conv.operand_types
    bare, residual = canonical.described(lhs, rhs, params), {"residual"} & conv.ending.stages
    names = (
        *((name, rhs.dtype) for name in ("x", "w", *residual)),
        *((n, _FLOAT32) for n in inputs),
    )
    options = bare.options._replace(fp8=conv.scope.options.fp8)
    return recast(bare, CallProblem, inputs=names, options=options, prior=prior)


@functools.lru_cache(1024)
def _of_calls(problem: CallProblem, batch: int, instances: int, results: Results) -> float:
    """The prior's inputs have so many `instances`."""
    is_backward = results[0][0] != "y"
    own = CallProblem.of(problem, is_backward)
    counts = {name: instances if name.startswith(PRIOR) else batch for name in own.input_names}
    counts = ({"dy": batch} if is_backward else {}) | counts | {"w": 1}
    types = {n: costs.type_of(own, n, k) for n, k in counts.items()}
    if not problem.prior and is_backward:
        return costs.of_call(CONVOLUTION.backward_p.name, own.conv, types, results)
    return steps.cost_of(steps.steps_of(problem, types, results))


def _of_prior(conv: Conv, prior: Prior, inputs: tuple[str, ...], instances: int = 1) -> list[float]:
    """What it adds going forward, and going backward."""
    gradients = (("dx", ()), ("dw", (0,)), *(("d" + name, (0,)) for name in inputs))
    fused, bare = _problem(conv, prior, inputs), _problem(conv, None)
    return [
        _of_calls(fused, conv.batch, instances, results)
        - _of_calls(bare, conv.batch, 1, results[:2])
        for results in ((("y", ()),), gradients)
    ]


def _of_moments(conv: Conv, span: Span) -> float:
    """What they add to the forward pass."""
    results = ("y", ()), ("moments", summed_axes(span, (conv.batch,)))
    with_them, without = (
        _of_calls(_problem(conv, None), conv.batch, 1, results[:n]) for n in (2, 1)
    )
    return with_them - without


def _of_norm(problem: NormProblem, x: Any, operands: tuple[str, ...], results: Results) -> float:
    batch = problem.batch_shape("x", x)
    types = {n: jax.ShapeDtypeStruct(batch + problem.item_shape(n), _FLOAT32) for n in operands}
    target = NORM.backward_p if "dy" in operands else NORM.forward_p
    return costs.of_call(target.name, problem, types, results)


def _bare(norm: Norm) -> NormProblem:
    return dataclasses.replace(known_moments.measuring(norm.problem), groups=norm.problem.groups)


def activation_pays(conv: Conv, prior: PriorActivation, has_epilogue: bool) -> bool:
    """Otherwise its result is written, by XLA or an epilogue, and its gradient takes a pass."""
    x = conv.eqn.invars[0].aval
    if not costs.are_known():
        return False
    moved = 2 if not has_epilogue else 0 if saves_output(prior.activation) else 1
    apart = costs.of_moving(*[x] * moved) + costs.of_moving(x, x, x)
    inputs = tuple(PRIOR + name for name, _ in prior.steps)
    forward, backward = _of_prior(conv, Prior(prior.activation), inputs)
    is_free_there = has_epilogue and not isinstance(prior.activation, Expression)
    if is_free_there and forward > _MOST_LOST_IN_INFERENCE * costs.of_conv(*conv.operand_types):
        return False
    return forward + backward < apart


def prologue_pays(norm: Norm) -> bool:
    """The same for a norm's own kernels. Without costs, the user has insisted on those."""
    x = norm.source.var.aval
    names = ("x", *prologue.parameters_of(norm.prologue))
    inputs = tuple((name, x.dtype) for name in names)
    fused = dataclasses.replace(
        known_moments.measuring(norm.problem),
        groups=norm.problem.groups,
        dtype=x.dtype,
        inputs=inputs,
        prologue=norm.prologue,
    )
    bare = dataclasses.replace(fused, inputs=inputs[:1], prologue=None)

    def both_passes(problem: NormProblem) -> float:
        own = problem.input_names
        backward = _of_norm(problem, norm.x.aval, ("dy", *own, "statistics"), (("dx", ()),))
        return _of_norm(problem, norm.x.aval, own, (("y", ()),)) + backward

    apart = costs.of_moving(x, x) + costs.of_moving(x, x, x)
    return not costs.are_known() or both_passes(fused) - both_passes(bare) < apart


def packing_pays(conv: Conv) -> bool:
    """Whether it is sooner done with its `kernel_norm` than behind that, in inference."""
    assert conv.kernel_norm
    if not costs.are_known():
        return False
    norm, prior = conv.kernel_norm.norm, None
    if isinstance(conv.prior, PriorNorm):
        prior = Prior(conv.prior.norm.after.activation, _bare(conv.prior.norm))
    bare = _problem(conv, prior)
    fused = dataclasses.replace(bare, kernel_norm=conv.kernel_norm.problem)
    with_it, without = (_of_calls(one, conv.batch, 1, Y_ALONE) for one in (fused, bare))
    return with_it - without < _of_norm(_bare(norm), norm.x.aval, ("x",), Y_ALONE)


class Takers(NamedTuple):
    """The convolutions that take their half of a norm."""

    writer: Conv | None = None
    reader: Conv | None = None
    in_training: bool = True


def cheapest(norm: Norm, writer: Conv | None, reader: Conv | None) -> Takers:
    if not costs.are_known() or not (writer or reader):
        return Takers()
    x, y, span = norm.source.var.aval, norm.result.var.aval, span_of(norm.problem)
    small, bare = _SMALL_KERNELS * costs.of_moving(), known_moments.measuring(norm.problem)
    own = _bare(norm)
    forward = _of_norm(own, norm.x.aval, ("x",), (("y", ()),))
    given = _of_moments(writer, span) if writer else math.inf
    if reader:
        measured = _of_norm(bare, norm.x.aval, ("x",), known_moments.MEASURED)
        finishing = small + costs.of_moving(x, x, x)
        if own.spans_a_position:  # One kernel of XLA's stacks the parameters.
            measured, small, finishing = 0, costs.of_moving(), costs.of_moving()
        backward = _of_norm(own, norm.x.aval, ("dy", "x", "statistics"), (("dx", ()),))
        prior, instances = (
            Prior(norm.after.activation, own),
            reader.batch if own.kind == "group norm" else 1,
        )
        in_forward, in_backward = _of_prior(reader, prior, (PRIOR + "scale",), instances)
        gain = forward - min(given, measured) - small - in_forward
        takers = Takers(writer if given < measured else None, reader)
        if gain + backward - in_backward - finishing > 0:
            return takers
        if gain > 0 and not norm.moments:
            return takers._replace(in_training=False)
    return Takers(writer if given + small + costs.of_moving(x, y) < forward else None)
