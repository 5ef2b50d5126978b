"""The three primitives of an op, with the rules that do not depend on which op it is.

`forward` gives y and what else is to be saved. `backward` gives the wanted gradients from dy.
`tangent` is its transpose: dy from the inputs' tangents. All take their arrays by name. Where
`backward` takes a `dskip`, `tangent` gives one, which is the tangent of x.
"""

from collections.abc import Callable, Sequence
from typing import Any

import jax
from jax.extend.core import Primitive
from jax.interpreters import batching, partial_eval

from jaxconv._arrays import Arrays, Results
from jaxconv._core.contexts import with_own_settings
from jaxconv._core.problem import Problem
from jaxconv._core.shards import result_type


def bind(
    primitive: Primitive, problem: Problem, arrays: Arrays, results: Results
) -> dict[str, jax.Array]:
    outputs = primitive.bind(
        *arrays.values(), problem=problem, operands=tuple(arrays), results=results
    )
    return {name: output for (name, _), output in zip(results, outputs, strict=True)}


def _abstract_eval(
    *avals: Any, problem: Problem, operands: tuple[str, ...], results: Results
) -> list[Any]:
    source = problem.data_name(operands)
    assert source is not None
    data = avals[operands.index(source)]
    return [result_type(problem, source, data, *result) for result in results]


def _batching_rule(primitive: Primitive) -> Callable[..., Any]:
    """Adds a batch axis in front. Parameters that are not mapped get it with size 1."""

    def rule(
        axis: Any,
        args: Sequence[jax.Array],
        dims: Sequence[int | None],
        *,
        problem: Problem,
        operands: tuple[str, ...],
        results: Results,
    ) -> tuple[list[jax.Array], list[int | None]]:
        arrays = dict(zip(operands, args, strict=True))
        if all(dim is None for dim in dims):
            return list(bind(primitive, problem, arrays, results).values()), [None] * len(results)
        for (name, array), dim in zip(arrays.items(), dims, strict=True):
            if dim is None and problem.is_parameter(name):
                arrays[name] = array[None]
            else:
                arrays[name] = batching.bdim_at_front(
                    array, dim, axis.size, axis.explicit_mesh_axis
                )
        shifted = tuple((name, tuple(i + 1 for i in summed)) for name, summed in results)
        return list(bind(primitive, problem, arrays, shifted).values()), [0] * len(results)

    return rule


def _prune(used: list[bool], *rest: Any) -> tuple[list[bool], Any]:
    """Drops unused results, and the saved arrays that only they needed."""
    eqn = rest[-1]  # What comes before it depends on the version of JAX.
    problem, operands, results = (eqn.params[key] for key in ("problem", "operands", "results"))
    if not any(used):
        return [False] * len(operands), None
    keep = [
        is_used or name in ("y", "dy") for is_used, (name, _) in zip(used, results, strict=True)
    ]

    def kept(values: Sequence[Any], flags: list[bool]) -> list[Any]:
        return [value for value, flag in zip(values, flags, strict=True) if flag]

    results = tuple(kept(results, keep))
    needed = operands
    if operands[0] == "dy":
        needed = problem.backward_operands(dict(results))
    read = [name in needed for name in operands]
    params = {"problem": problem, "operands": tuple(kept(operands, read)), "results": results}
    return read, eqn.replace(
        invars=kept(eqn.invars, read), outvars=kept(eqn.outvars, keep), params=params
    )


def make_primitive(name: str) -> Primitive:
    primitive = Primitive(name)
    primitive.multiple_results = True
    primitive.def_abstract_eval(_abstract_eval)
    batching.fancy_primitive_batchers[primitive] = with_own_settings(_batching_rule(primitive))
    partial_eval.dce_rules[primitive] = _prune

    # Reached under `jax.disable_jit`, and when a jaxpr is evaluated eagerly.
    compiled = jax.jit(primitive.bind, static_argnames=("problem", "operands", "results"))

    @primitive.def_impl
    def _run(*args: jax.Array, **params: Any) -> list[jax.Array]:
        with jax.disable_jit(False):
            return compiled(*args, **params)

    return primitive
