"""What `explain` says of one of jaxconv's calls: it goes the way that lowering will."""

import dataclasses
import math
from collections.abc import Iterator, Mapping
from typing import Any

import jax

from jaxconv._arrays import Y_ALONE
from jaxconv._conv import gathers, repeats
from jaxconv._conv.rules import CONVOLUTION
from jaxconv._core.lowering import fast_gradients, plan_call
from jaxconv._core.notes import Note
from jaxconv._core.shards import is_taken_apart
from jaxconv._explain import times
from jaxconv._explain.records import Record
from jaxconv._graph.match.jaxprs import Equation, jaxprs_of, trace
from jaxconv._neighbours.problem import PRIOR, FusedProblem, is_neighbours, is_prior
from jaxconv._neighbours.rules import FUSED
from jaxconv._neighbours.steps import planned
from jaxconv._norm.problem import CHANNEL_MOMENTS
from jaxconv._norm.rules import NORM
from jaxconv._pool.rules import POOLING
from jaxconv._sharding.split import is_position, typed_spec

_OPS: tuple[Any, ...] = (CONVOLUTION, FUSED, NORM, POOLING)
FORWARD, BACKWARD = {op.forward_p: op for op in _OPS}, {op.backward_p: op for op in _OPS}
_COLLECTIVES = {"ppermute": "halo exchange", "psum": "all-reduce"}


def _nested(jaxpr: Any) -> Iterator[Equation]:
    for eqn in jaxpr.eqns:
        yield eqn
        for inner in jaxprs_of(eqn):
            yield from _nested(inner)


def _on_a_shard(eqn: Equation) -> list[Equation]:
    """The calls and the collectives that a device runs for it."""
    p, ops = eqn.params, FORWARD | BACKWARD
    if not is_taken_apart(p["problem"], eqn.invars[0].aval):
        return [eqn]

    def lowered(*args: jax.Array) -> Any:
        arrays = dict(zip(p["operands"], args, strict=True))
        return ops[eqn.primitive].on_shards(p["problem"], arrays, p["results"])

    steps = _nested(trace(lowered, eqn.invars, eqn))
    return [step for step in steps if step.primitive in ops or step.primitive.name in _COLLECTIVES]


def _calls(
    eqn: Equation, platform: str, devices: int
) -> Iterator[tuple[str, Any, Mapping[str, Any], Any]]:
    """The target, problem, operands and results of each call that it is lowered to."""
    problem, results = eqn.params["problem"], eqn.params["results"]
    types = dict(zip(eqn.params["operands"], (var.aval for var in eqn.invars), strict=True))
    target = eqn.primitive.name
    if isinstance(problem, FusedProblem):
        if calls := planned(platform, problem, types, results, devices):
            yield from (step for step, _ in calls)
            return
        target = (CONVOLUTION.backward_p if "dy" in types else CONVOLUTION.forward_p).name
        names = [name for name in problem.conv_gradients(dict(results)) if name != "moments"]
        types = {name: aval for name, aval in types.items() if not is_neighbours(name)}
        problem, results = problem.conv, tuple((n, dict(results).get(n, ())) for n in names)
    if problem.op == "convolution" and not gathers.is_direct(problem, results):
        problem = problem.bare
        for short in repeats.shortcuts(target, platform, problem, types, results, devices):
            yield target, short.transposed, short.operands(types), short.results
            results = tuple(result for result in results if result not in short.results)
        dw = tuple(result for result in results if result[0] == "dw")
        for _, own, _ in gathers.dx_passes(problem, results):
            yield target, own, {n: types[n] for n in ("dy", "w")}, (("dx", ()),)
        types, results = {n: types[n] for n in ("dy", *gathers.SOURCES) if n in types}, dw
    if "dskip" in types and problem.backwards:
        inputs = {"x": types["dy"], "w": types["w"], "residual": types.pop("dskip")}
        yield CONVOLUTION.forward_p.name, problem.backwards, inputs, Y_ALONE
        results = tuple(result for result in results if result[0] != "dx")
    yield target, problem, types, results


def _split_of(eqn: Equation) -> tuple[str, ...]:
    problem, data = eqn.params["problem"], eqn.invars[0].aval
    batch = typed_spec(data)[: len(problem.batch_shape(eqn.params["operands"][0], data))]

    def said(role: Any) -> str:
        if is_position(role):  # A batch norm's batch is among them.
            return f"{'' if problem.op == 'batch norm' else 'spatial '}axis {role}"
        return role if isinstance(role, str) else "batch"

    roles = [
        *((-1, names) for names in batch if names),
        *(problem.split.roles if problem.split else ()),
    ]
    return tuple(f"{said(role)} over {' and '.join(map(str, names))}" for role, names in roles)


def _wanted(eqns: list[Equation]) -> set[str]:
    """The inputs whose gradients these passes compute."""
    results = (r for eqn in eqns if eqn.primitive in BACKWARD for r in eqn.params["results"])
    return {eqns[0].params["problem"].primal(name) for name, _ in results}


def records_of(is_part: bool, eqns: list[Equation], platform: str) -> list[Record]:
    """A norm that a convolution has taken in comes before it, with its engines and no time."""
    record, problem = _record_of(is_part, eqns, platform), eqns[0].params["problem"]
    norm = isinstance(problem, FusedProblem) and problem.prior and problem.prior.norm
    if not norm:
        return [record]
    note, wanted = norm.options.note or Note(), _wanted(eqns)
    names = ["x", *(n for n in problem.input_names if is_prior(n) and n != PRIOR + CHANNEL_MOMENTS)]
    stages = ["input_bias"] * (PRIOR + "input_bias" in names) + list(norm.stages)
    own = dataclasses.replace(
        record,
        op=norm.op,
        shapes=note.shapes,
        fused=(*note.fused, *stages, "into the next convolution"),
        gradients=tuple(name.removeprefix(PRIOR) for name in names if name in wanted),
        skipped=tuple(name.removeprefix(PRIOR) for name in names if name not in wanted),
        microseconds=0.0,
        fp8=(),
    )
    return [own, record]


def _record_of(is_part: bool, eqns: list[Equation], platform: str) -> Record:
    """`eqns` are its passes. `is_part` says that it reads one part of a concatenation."""
    problem = eqns[0].params["problem"]
    if isinstance(problem, FusedProblem) and "moments" not in dict(eqns[0].params["results"]):
        problem = dataclasses.replace(problem, moments=None)
    note = problem.options.note or Note()
    wanted = {*note.summed, *_wanted(eqns)}
    engines: list[str] = []
    in_fp8: list[str] = []
    collectives = ["all-gather"] * bool(problem.split and problem.split.gathers)
    norm = problem.prior and problem.prior.norm if isinstance(problem, FusedProblem) else problem
    collectives += ["all-reduce"] * bool(getattr(norm, "axis_names", ()))
    reasons, has_stages, adds_gradients = [], True, False
    for eqn, step in [(one, step) for one in eqns for step in _on_a_shard(one)]:
        if step.primitive.name in _COLLECTIVES:
            collectives.append(_COLLECTIVES[step.primitive.name])
            continue
        mesh = step.invars[0].aval.sharding.mesh
        devices = math.prod(mesh.shape[axis] for axis in mesh.auto_axes)
        for target, own, types, passes in _calls(step, platform, devices):
            if not (call := plan_call(target, platform, own, types, passes, devices)):
                continue
            fast = fast_gradients(call, platform, own, types, passes, devices)
            if part := plan_call(target, platform, own, types, fast, devices):
                engines += part.plan.engines
            engines += ["xla"] if call.falls_back else call.plan.engines
            ours = part or call
            if "fp8" in ours.folding.problem.attributes() and not ours.falls_back:
                in_fp8.append("dx" if eqn.primitive in BACKWARD else "y")
            reasons += [call.plan.reason] * bool(call.plan.reason)
            if eqn is eqns[0]:
                has_stages &= {*own.stages} >= {*problem.stages} and (
                    call.falls_back or not call.leaves_stages
                )
            adds = "dskip" in types or ("dy" in step.params["operands"] and "dy" not in types)
            adds_gradients |= adds and not call.falls_back and not call.leaves_stages
    # A scale and a bias are part of any norm, and an offset is part of a scale.
    affine = ("offset",) if problem.op == "convolution" else ("scale", "bias")
    stages = [stage for stage in problem.stages * has_stages if stage not in affine]
    is_part |= "head" in problem.input_names
    fused = [*["concatenation"] * is_part, *note.fused, *stages, *["gradient sum"] * adds_gradients]
    names = [
        name
        for name in problem.input_names
        if not is_neighbours(name) and name not in (CHANNEL_MOMENTS, "head")
    ]
    skipped = [name for name in names if name not in wanted]
    given = times.size_of(note.shapes[-1]) if note.shapes and eqns[0].primitive in FORWARD else 0
    return Record(
        "",
        problem.op,
        note.shapes,
        problem.dtype.name,
        tuple(dict.fromkeys(engines or ["neighbour"] * (CHANNEL_MOMENTS in problem.input_names))),
        tuple(dict.fromkeys(fused)),
        tuple(name for name in names if name in wanted),
        () if note.is_differentiated else tuple(skipped),
        "; ".join(dict.fromkeys(reasons)),
        _split_of(eqns[0]),
        tuple(dict.fromkeys(collectives)),
        mapped=max(round(times.size_of(eqns[0].outvars[0].aval.shape) / given), 1) if given else 1,
        microseconds=sum(map(times.of_call, eqns)),
        fp8=tuple(dict.fromkeys(in_fp8)),
    )
