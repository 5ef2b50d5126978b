"""A norm that is written out, by a framework or by hand:

    mean, variance = x.mean((0, 1, 2)), x.var((0, 1, 2))
    y = (x - mean) * rsqrt(variance + epsilon) * scale + bias
    average = 0.9 * average + 0.1 * mean

becomes the bare op, whose moments serve the other readers of the mean and the variance. It is
then fused as any other norm is.
"""

import dataclasses
import functools
import math
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp

from jaxconv._arrays import KERNEL_DTYPES, accumulator
from jaxconv._core.arguments import is_static
from jaxconv._core.lowering import plan_call
from jaxconv._core.notes import Note, expected_platform, plain_norm
from jaxconv._core.options import Options
from jaxconv._core.shards import placed, split_as_typed
from jaxconv._graph.match import algebra, norm_stages, norms, readers, strides
from jaxconv._graph.match.algebra import Deviation, Mean, Polynomial, Symbol
from jaxconv._graph.match.chains import Chain
from jaxconv._graph.match.graph import Graph
from jaxconv._graph.match.jaxprs import Atom, Equation, as_function
from jaxconv._graph.match.norm_axes import Axes, as_of_a_kernel, axes_of
from jaxconv._graph.match.norms import Miss, Norm, is_x
from jaxconv._graph.nodes.fusion import Fusion, compiles_expressions
from jaxconv._graph.scopes import Scope, is_under_grad
from jaxconv._norm.problem import NormProblem
from jaxconv._norm.rules import NORM
from jaxconv._sharding.split import typed_spec
from jaxconv._sharding.types import resharded, spec_of, varying_together


def name_of(found: Norm | Miss) -> str:
    axes = axes_of(found) if isinstance(found, Norm) else None
    return axes.kind if axes else "norm"


def _refusal(norm: Norm, axes: Axes) -> str:
    x, y = norm.x.aval, norm.result.aval
    if not {x.dtype, y.dtype} <= KERNEL_DTYPES or y.weak_type:
        return f"the kernels take 16- to 64-bit floats that are not weakly typed, got {x} and {y}"
    if not is_static(tuple(y.shape[axis] for axis in axes.positions + axes.channels)):
        return f"the channels and the axes that it reduces cannot be symbolic, got {y.shape}"
    mesh, spec = y.sharding.mesh, typed_spec(y)
    shards = math.prod(mesh.shape[name] for axis in axes.channels for name in spec[axis])
    if axes.groups % shards or any(spec[axis] for axis in axes.channels[1:]):
        return f"{shards} shards of its channels would cut its {axes.groups} groups"
    if any(spec_of(x)) and (x.shape != y.shape or strides.joined(norm.data) != norm.formula.whole):
        return "it rearranges an array that is split over devices"
    if norm.axis_names and (any(spec_of(x)) or any(spec)):
        return "it is split over devices besides those that exchange its statistics"
    if x.manual_axis_type != y.manual_axis_type and axes.kind == "batch norm":
        return "its parameters differ between devices, and its statistics do not"
    return ""


def _loss(norm: Norm, axes: Axes, is_beside_conv: bool, is_in_order: bool, options: Options) -> str:
    """Why XLA is expected to be no slower; empty if it is not."""
    mesh = norm.x.aval.sharding.mesh
    if is_under_grad(norm.root):
        return "its gradient is written out already; accelerate the loss, then take grad"
    if not axes.positions and set(axes.batch[-1:]) & norm.parameter_axes:
        return "its scale or bias would be as large as its input"
    if not is_beside_conv and (axes.kind != "group norm" or not is_in_order):
        return "no convolution is beside it, so XLA can fuse it with its neighbours"
    is_hidden = not options.may_be_split and any(mesh.shape[name] > 1 for name in mesh.auto_axes)
    if axes.kind != "group norm" and is_hidden:
        return "XLA may split it over devices in a way that the kernels would have to gather"
    return ""


def _moment(norm: Norm, var: Atom, order: strides.Strides) -> int | None:
    """0 for the norm's mean, and 1 for its variance, if the groups lie in the op's order."""
    value, is_centred = norm.formula.values.get(var, {}), norm.deviation.is_centred
    if norm.formula.as_deviation(value) == (Symbol(Deviation(is_centred, 0), order), 1):
        return 1
    weight = value.get(algebra.term(Symbol(Mean(1), order)), 0)
    return 0 if is_centred and len(value) == 1 and norm.formula.is_near(weight, 1) else None


def _replaced(
    graph: Graph, norm: Norm, axes: Axes
) -> tuple[list[Equation], dict[Atom, int]] | None:
    """The equations that the op makes needless, and the moments that others read.

    None if XLA would still have to make one of the sums.
    """
    kept = ([run for run in norm.statistics[i] if run.stride] for i in axes.batch + axes.channels)
    order, last = strides.joined(kept), graph.position[graph.producer(norm.result)]
    needless: set[Equation] = set()
    moments, needed = {}, set()
    for eqn in sorted(norm.formula.eqns, key=graph.position.__getitem__, reverse=True):
        (var,) = eqn.outvars
        users = [user for user in graph.users(var) if user not in needless]
        if graph.position[eqn] > last:
            continue
        if var is norm.result or not users:
            needless.add(eqn)
        elif (moment := _moment(norm, var, order)) is not None:
            needless.add(eqn)
            moments[var] = moment
        else:
            needed.add(eqn)
    if any(map(algebra.is_sum, needed)) or needless & graph.taken:
        return None
    return list(needless), moments


def _shares_a_widened_input(graph: Graph, norm: Norm, replaced: list[Equation]) -> bool:
    """Its gradient would then be rounded before it is added to the other readers'."""
    shared = (eqn.outvars[0] for eqn in norm.formula.eqns.difference(replaced))
    wide = (
        var for var in shared if var.aval.dtype != norm.x.aval.dtype and is_x(norm.formula, var)
    )
    return any(user in replaced for var in wide for user in graph.users(var))


def _evaluated(
    value: Polynomial, leaf: Callable[[Symbol], jax.Array], unit: jax.Array
) -> jax.Array:
    def product(term: algebra.Term, weight: float) -> jax.Array:
        factors = [leaf(s) if power == 1 else leaf(s) ** power for s, power in sorted(term)]
        if weight != 1 or not factors:
            factors.append(weight * unit)
        return functools.reduce(jnp.multiply, factors)

    return functools.reduce(jnp.add, [product(*item) for item in value.items()])


def _invariant_like(value: jax.Array, aval: Any) -> jax.Array:
    """Behind an exchange within one device, only a statistic's type has changed."""
    own, wanted = (a.manual_axis_type.varying for a in (jax.typeof(value), aval))
    value = jax.lax.psum(value, tuple(sorted(own - wanted, key=str))) if own - wanted else value
    return jax.lax.pcast(value, tuple(sorted(wanted - own, key=str)), to="varying")


def _as_op(
    norm: Norm, axes: Axes, problem: NormProblem, moments: dict[Atom, int], *arrays: jax.Array
) -> list[jax.Array]:
    """`arrays` are x, and the leaf of each of the norm's parameters."""
    y, wide = norm.result.aval, accumulator(problem.dtype)
    inner = (
        axes.positions + axes.channels if problem.channels_last else axes.channels + axes.positions
    )
    order = axes.batch + inner
    order += [axis for axis in range(y.ndim) if axis not in order]
    leaves = dict(zip(norm.parameters, arrays[1:], strict=True))

    def leaf(symbol: Symbol) -> jax.Array:
        return strides.arranged(leaves[symbol], norm.axes_of(symbol)).astype(wide)

    def as_parameter(value: Polynomial) -> jax.Array:
        array = _evaluated(value, leaf, jnp.ones((1,) * y.ndim, wide))
        shape = [(y.shape if i in axes.channels else array.shape)[i] for i in range(y.ndim)]
        batch = [shape[axis] for axis in axes.batch] or [1]
        return jnp.broadcast_to(array, shape).transpose(order).reshape(*batch, problem.channels)

    batch = [y.shape[axis] for axis in axes.batch] or [1]
    x = strides.arranged(arrays[0], norm.data).transpose(order)
    inputs = {"x": x.reshape(*batch, *problem.item_shape("x"))}
    if norm.scale != {algebra.ONE: 1}:
        inputs["scale"] = as_parameter(norm.scale)
    if norm.bias:
        inputs["bias"] = as_parameter(norm.bias)
    problem = split_as_typed(problem, jax.typeof(inputs["x"]))
    problem, inputs = problem.on(varying_together(placed(problem, inputs)))
    outputs = NORM.forward(problem, inputs, problem.outputs)
    result = outputs["y"].reshape(x.shape).transpose([order.index(i) for i in range(y.ndim)])
    values = [
        result,
        *(outputs["moments"][..., i].reshape(v.aval.shape) for v, i in moments.items()),
    ]
    return [
        _invariant_like(resharded(value.astype(var.aval.dtype), var.aval.sharding), var.aval)
        for value, var in zip(values, (norm.result, *moments), strict=True)
    ]


def _problem(norm: Norm, axes: Axes, channels_last: bool, options: Options) -> NormProblem:
    """Without the parameters."""
    shape, dtype = norm.result.aval.shape, norm.x.aval.dtype
    return NormProblem(
        dtype=dtype,
        inputs=(("x", dtype),),
        activation=None,
        options=options.lenient(),
        kind=axes.kind,
        spatial=tuple(shape[axis] for axis in axes.positions),
        channels=math.prod(shape[axis] for axis in axes.channels),
        groups=axes.groups,
        channels_last=channels_last,
        epsilon=norm.deviation.epsilon,
        floor=norm.deviation.floor,
        axis_name=norm.axis_names or None,
    )


def _planners_refusal(problem: NormProblem, size: Any) -> str:
    samples = size // math.prod(problem.item_shape("x"))
    x = jax.ShapeDtypeStruct((samples, *problem.item_shape("x")), problem.dtype)
    call = plan_call(NORM.forward_p.name, expected_platform(), problem, {"x": x}, (("y", ()),))
    return call.plan.reason if call else ""


def _ends_in_32_bits(
    graph: Graph, y: Atom, parameter_axes: list[int], problem: NormProblem
) -> bool:
    """Whether the fused call would store a float32 result that XLA keeps inside a kernel."""
    takes_expression = compiles_expressions(problem.options)
    end = norm_stages.after(Chain.start(graph, y), parameter_axes, problem, takes_expression).chain
    return end.dtype.itemsize == 4 and readers.xla_absorbs(graph, end.var)


def _fuse(graph: Graph, norm: Norm, options: Options) -> Fusion | str:
    """Or the reason to leave it."""
    if options.implementation == "xla":
        return "implementation='xla'"
    is_beside_conv = readers.is_beside_conv(graph, norm.x, norm.result)
    # XLA takes six kernels to standardise weights and go back through that.
    is_kernel = not is_beside_conv and readers.is_kernel(graph, norm.result)
    of_kernel = as_of_a_kernel(norm) if is_kernel else None
    if (axes := of_kernel or axes_of(norm)) is None:
        return "its groups are not runs of channels"
    if reason := _refusal(norm, axes):
        return reason
    # Convolutions run channels last, so XLA cancels the transposes between them and such a norm.
    last = axes.batch + axes.positions + axes.channels
    first = axes.batch + axes.channels + axes.positions
    channels_last = is_beside_conv or last == sorted(last) or first != sorted(first)
    problem = _problem(norm, axes, channels_last, options)
    if options.implementation == "auto":
        loss = _loss(
            norm, axes, is_beside_conv or bool(of_kernel), sorted(last) in (last, first), options
        )
        if reason := loss or _planners_refusal(problem, norm.x.aval.size):
            return reason
        varying = axes.batch + axes.channels
        if norm.x.aval.dtype.itemsize == 2 and _ends_in_32_bits(
            graph, norm.result, varying, problem
        ):
            return "its result stays in float32, which XLA need not store"
    eqns, moments = _replaced(graph, norm, axes) or ([], {})
    inputs = [norm.x, *(norm.formula.leaves[leaf.meaning] for leaf in norm.parameters)]
    held = readers.held_back(graph, moments, eqns, inputs) if eqns else None
    if held is None:
        return "other code needs its sums, or its statistics before its result"
    if _shares_a_widened_input(graph, norm, eqns):
        return "other code reads its input in float32 too"
    problem = dataclasses.replace(
        problem, dtype=norm.result.aval.dtype, gives_moments=bool(moments)
    )
    function = functools.partial(_as_op, norm, axes, problem, moments)
    return Fusion(norm.root, eqns, inputs, [norm.result, *moments], function, held)


def _attempt(graph: Graph, found: Norm | Miss, scope: Scope) -> Fusion | str:
    options, explanation, is_differentiated, _ = scope.of(found.root)
    if explanation:
        note = Note((found.x.aval.shape,), is_differentiated=is_differentiated)
        options = options._replace(note=note)
    return _fuse(graph, found, options) if isinstance(found, Norm) else found.reason


def lift(graph: Graph, root: Equation, scope: Scope) -> Fusion | None:
    fusion = (found := norms.at(graph, root)) and _attempt(graph, found, scope)
    return fusion if isinstance(fusion, Fusion) else None


def mark(graph: Graph, root: Equation, scope: Scope) -> Fusion | None:
    """For `explain`, a norm that is left alone gets a mark at its root."""
    found = norms.at(graph, root) if scope.explanation else None
    if isinstance(found, Norm) and not graph.users(found.result):  # Only its root is needed.
        return None
    if not found or not isinstance(reason := _attempt(graph, found, scope), str):
        return None

    def marked(*arrays: jax.Array) -> Any:
        compute = functools.partial(as_function(root), *arrays)
        return plain_norm(compute, name_of(found), reason, found.x.aval)

    return Fusion(root, [root], root.invars, root.outvars, marked)
