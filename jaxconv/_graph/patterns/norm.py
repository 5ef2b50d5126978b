"""A norm with what surrounds it, through any casts:

    h = group_norm(x + conv_bias + embedding)  # jaxconv's, or one that was written out
    y = silu(h * (1 + gain) + shift + skip).astype(bfloat16)

becomes

    group_norm(x, scale, bias, input_bias=..., residual=skip, activation="silu", dtype=bfloat16)
"""

import dataclasses
import functools
from typing import NamedTuple

import jax
import jax.numpy as jnp

from jaxconv._arrays import Arrays, accumulator
from jaxconv._core import derivatives
from jaxconv._graph.match import elementwise, readers
from jaxconv._graph.match.chains import Chain, Operand
from jaxconv._graph.match.graph import Graph
from jaxconv._graph.match.jaxprs import Atom, Equation
from jaxconv._graph.patterns import gradient_sum
from jaxconv._graph.patterns.fusion import Fusion, compiles_expressions
from jaxconv._graph.scopes import Scope
from jaxconv._norm.problem import NormProblem
from jaxconv._norm.rules import NORM
from jaxconv._stages.activations import AnyActivation, coefficients_of

_apply = jax.jit(functools.partial(derivatives.apply, NORM), static_argnums=0)


class _Side(NamedTuple):
    """What is fused before the norm, or after it."""

    chain: Chain
    steps: list[tuple[str, Operand]]  # each names the input that an operand goes into
    activation: AnyActivation = None


def _before(chain: Chain, parameter_axes: list[int]) -> _Side:
    steps = []
    while found := chain.past("add", False, parameter_axes):
        chain = found[0]
        steps.append(("input_bias", found[1]))
    return _Side(chain.in_16_bits(onward=False), steps)


def _after(chain: Chain, parameter_axes: list[int], problem: NormProblem) -> _Side:
    steps = []

    def take(name: str, primitive: str, axes: list[int] | None) -> bool:
        nonlocal chain
        if found := chain.past(primitive, True, axes):
            chain = found[0]
            steps.append((name, found[1]))
        return bool(found)

    activation = problem.activation
    if not activation and "residual" not in problem.input_names:
        while take("scale", "mul", parameter_axes) or take("bias", "add", parameter_axes):
            pass
        take("residual", "add", None)
    if not activation:
        axes = parameter_axes if compiles_expressions(problem.options) else None
        chain, activation, coefficients = elementwise.behind(chain, axes)
        steps += zip(coefficients_of(activation), coefficients, strict=True)
    return _Side(chain.in_16_bits(onward=True), steps, activation)


def ends_in_32_bits(graph: Graph, y: Atom, parameter_axes: list[int], problem: NormProblem) -> bool:
    """Whether the fused call would store a float32 result that XLA keeps inside a kernel."""
    end = _after(Chain.start(graph, y), parameter_axes, problem).chain
    return end.dtype.itemsize == 4 and readers.xla_absorbs(graph, end.var)


def is_call(eqn: Equation) -> bool:
    """Whether it is a norm that has not been differentiated."""
    return eqn.primitive is NORM.forward_p and "statistics" not in dict(eqn.params["results"])


def fuse(graph: Graph, eqn: Equation, scope: Scope) -> Fusion:
    problem: NormProblem = eqn.params["problem"]
    given = dict(zip(eqn.params["operands"], eqn.invars, strict=True))
    rank, batch = given["x"].aval.ndim, len(problem.batch_shape("x", given["x"].aval))
    # Without positions, a parameter of each sample's own would be as large as x.
    varying = range(batch if problem.spatial else batch - 1)
    parameter_axes = [*varying, rank - 1 if problem.channels_last else batch]

    source, steps, _ = _before(Chain.start(graph, given["x"]), parameter_axes)
    after = _after(Chain.start(graph, eqn.outvars[0]), parameter_axes, problem)
    if after.chain.skips_a_rounding:
        plain = Chain.start(graph, eqn.outvars[0], may_cast=False)
        after = _after(plain, parameter_axes, problem)
        after = after._replace(
            chain=dataclasses.replace(after.chain, may_cast=True).in_16_bits(True)
        )
    moments = [var for var in eqn.outvars[1:] if graph.users(var)]
    operands = [operand.atom for _, operand in after.steps]
    held = readers.held_back(graph, moments, [eqn, *after.chain.eqns], operands)
    if held is None:
        after, held = _Side(Chain.start(graph, eqn.outvars[0]), [], problem.activation), []
    result, steps = after.chain, steps + after.steps
    if problem.options.note and {"scale", "bias"} & dict(steps).keys():
        problem.options.note.fused += ("film",)

    dtype = result.dtype
    problem = dataclasses.replace(
        problem, dtype=dtype, activation=after.activation, gives_moments=bool(moments)
    )
    others = {name: atom for name, atom in given.items() if name != "x"}
    pairs = [*others.items(), *((name, operand.atom) for name, operand in steps)]
    eqns, forks = [*source.eqns, eqn, *result.eqns], False
    if "residual" not in dict(pairs):
        # The kernels read `dskip` where they would read a residual.
        shared = dataclasses.replace(source, may_cast=False).past_idle(onward=False)
        if forks := dtype == source.dtype and gradient_sum.pays(graph, shared.var, eqns, scope):
            source, eqns = shared, [*shared.eqns, eqn, *result.eqns]

    def as_parameter(array: jax.Array) -> jax.Array:
        array = jax.lax.squeeze(array, [i for i in range(batch, rank) if i not in parameter_axes])
        if array.dtype == source.dtype and array.shape[-1] == problem.channels:
            return array  # Widening would double its per-example gradients.
        wide = array.astype(accumulator(problem.dtype))
        return jnp.broadcast_to(wide, (*wide.shape[:-1], problem.channels))

    def fused(x: jax.Array, *rest: jax.Array) -> list[jax.Array]:
        inputs = dict(zip(others, rest, strict=False))
        for (name, operand), array in zip(steps, rest[len(others) :], strict=True):
            array = operand.to_op(array)
            inputs |= _merged(inputs, name, array if name == "residual" else as_parameter(array))
        x = source.view.to_op(source.named(x))
        outputs = _apply(*dataclasses.replace(problem, forks=forks).on({"x": x} | inputs))
        y = outputs["y"].astype(dtype)
        y = result.named(result.view.from_op(y) if result.eqns else y)
        skip = [source.view.from_op(outputs["skip"])] if forks else []
        return [y, *(outputs["moments"].astype(var.aval.dtype) for var in moments), *skip]

    atoms = [source.var, *(atom for _, atom in pairs)]
    fusion = Fusion(eqn, eqns, atoms, [result.var, *moments], fused, held)
    return gradient_sum.forking(fusion) if forks else fusion


def _merged(inputs: Arrays, name: str, value: jax.Array) -> Arrays:
    """The inputs that change when the norm's result is scaled, or something is added."""

    def old(name: str) -> jax.Array:
        return inputs[name].astype(accumulator(value.dtype))

    if name == "scale":
        return {name: value} | {key: old(key) * value for key in ("scale", "bias") if key in inputs}
    return {name: old(name) + value if name in inputs else value}
