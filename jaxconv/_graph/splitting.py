"""Gives jaxconv's calls the splits that their arrays have on an auto mesh.

It is the last round of `accelerate`. No type changes, only each call's problem, so it serves calls
that passes made and direct ones alike.
"""

import functools
import itertools
from collections.abc import Callable, Mapping
from typing import Any

from jaxconv._arrays import Shape
from jaxconv._core.problem import Problem
from jaxconv._core.shards import with_split
from jaxconv._graph.internals import name_of, with_rules
from jaxconv._graph.match.jaxprs import Equation, is_entered, opened, with_bodies, with_equations
from jaxconv._graph.match.placement import Placement
from jaxconv._graph.recording import run_recorded
from jaxconv._sharding.split import Spec, typed_spec

Found = dict[Problem, Problem]  # each problem, and the same with its split


def split_calls(
    jaxpr: Any, mesh: Any, by_shape: Mapping[Shape, Spec] | None = None, known: Found | None = None
) -> Any:
    """A derivative rule takes `by_shape` and `known` from the call that it belongs to."""
    return _split(jaxpr, Placement.of(jaxpr, mesh, by_shape or {}), mesh, known or {}, {})


def _with_split(eqn: Equation, placement: Placement, mesh: Any) -> Problem:
    names = (*eqn.params["operands"], *dict(eqn.params["results"]))
    atoms = dict(zip(names, eqn.invars + eqn.outvars, strict=True))
    specs = {
        name: [a + b for a, b in zip(typed_spec(atom.aval), placement.spec(atom), strict=True)]
        for name, atom in atoms.items()
    }
    own = eqn.invars[0].aval.sharding.mesh
    types = {name: atom.aval for name, atom in atoms.items()}
    return with_split(eqn.params["problem"], mesh if own.empty else own, types, specs)


def _split(jaxpr: Any, placement: Placement, mesh: Any, known: Found, found: Found) -> Any:
    """It adds to `found`. The jaxpr is the same object if nothing changes."""

    def of_equation(index: int, eqn: Equation) -> Equation:
        if isinstance(problem := eqn.params.get("problem"), Problem):
            split = found[problem] = known.get(problem) or _with_split(eqn, placement, mesh)
            return eqn if split == problem else eqn.replace(params=eqn.params | {"problem": split})
        if not is_entered(eqn):
            return eqn
        inside: Found = {}
        inner = (placement.inner[index, number] for number in itertools.count())
        new = with_bodies(eqn, lambda body: _split(body, next(inner), mesh, known, inside))
        found.update(inside)
        specs = ((atom, placement.spec(atom)) for atom in eqn.invars + eqn.outvars)
        by_shape = {atom.aval.shape: spec for atom, spec in specs if any(spec)}
        # A rule may hold calls that the function itself does not.
        if not name_of(eqn).startswith("custom_") or (new is eqn and not by_shape):
            return new
        of_rule = functools.partial(split_calls, mesh=mesh, by_shape=by_shape, known=inside)

        def split_made(make: Callable[[], Any]) -> Any:
            rule, *rest = make()
            return of_rule(rule), *rest

        run = functools.partial(run_recorded, rewrite=lambda jaxpr, _: of_rule(jaxpr))
        return with_rules(new, split_made, run)

    eqns = list(itertools.starmap(of_equation, enumerate(jaxpr.eqns)))
    is_same = all(new is old for new, old in zip(eqns, jaxpr.eqns, strict=True))
    return jaxpr if is_same else with_equations(jaxpr, eqns, opened(jaxpr).outvars)
