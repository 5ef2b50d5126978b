"""Takes jaxprs apart and puts them together, alike in every supported version of JAX."""

import contextlib
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.extend import source_info_util
from jax.extend.core import ClosedJaxpr, Jaxpr, Literal, Var

from jaxconv._core.contexts import own_settings
from jaxconv._graph.internals import has_objects, name_of, params_of, with_params

# JAX annotates their types as abstract values, which have no shape.
Atom = Any  # a Var or a Literal
Equation = Any

# Others' jaxprs, such as a Pallas kernel's, are not ordinary JAX programs.
_ENTERED = frozenset(
    (
        *("jit", "closed_call", "eval_jaxpr", "remat2", "checkpoint", "shard_map"),
        *("scan", "while", "cond", "custom_jvp_call", "custom_vjp_call", "custom_vmap_call"),
        "custom_linear_solve",
    )
)


def is_jaxpr(value: Any) -> bool:
    return isinstance(value, Jaxpr | ClosedJaxpr)


def is_backward(names: str) -> bool:
    """Whether a name stack is that of an equation in a backward pass."""
    return "transpose(" in names


def is_entered(eqn: Equation) -> bool:
    """Whether it is a call whose bodies `accelerate` rewrites."""
    return name_of(eqn) in _ENTERED and bool(eqn.outvars or eqn.effects)


def jaxprs_of(eqn: Equation) -> Iterator[Any]:
    """Its bodies, with their constants."""
    for value in params_of(eqn).values():
        yield from filter(is_jaxpr, value if isinstance(value, tuple | list) else [value])


def equations_in(eqn: Equation) -> Iterator[Equation]:
    """Those of its bodies themselves."""
    return (inner for body in jaxprs_of(eqn) for inner in body.eqns)


def with_bodies(eqn: Equation, change: Callable[[Any], Any]) -> Equation:
    """With `change` of each body, in that order. It is the same object if they all are."""
    changed = False

    def visit(value: Any) -> Any:
        nonlocal changed
        if isinstance(value, tuple) and any(map(is_jaxpr, value)):
            return tuple.__new__(type(value), map(visit, value))
        new = change(value) if is_jaxpr(value) else value
        changed |= new is not value
        return new

    params = {name: visit(value) for name, value in params_of(eqn).items()}
    return with_params(eqn, params) if changed else eqn


def opened(jaxpr: Any) -> Any:
    """Before JAX 0.11, a closed jaxpr wraps an open one."""
    return jaxpr if isinstance(jaxpr, Jaxpr) else jaxpr.jaxpr


def with_equations(jaxpr: Any, eqns: Sequence[Equation], outvars: Sequence[Atom]) -> Any:
    is_high = opened(jaxpr).is_high or has_objects(eqns)
    new = opened(jaxpr).replace(eqns=list(eqns), outvars=list(outvars), is_high=is_high)
    return new if isinstance(jaxpr, Jaxpr) else jaxpr.replace(jaxpr=new)


def _has_64_bits(eqn: Equation) -> bool:
    dtypes = (getattr(atom.aval, "dtype", None) for atom in (*eqn.invars, *eqn.outvars))
    return any(
        isinstance(dtype, np.dtype) and dtype != jax.dtypes.canonicalize_dtype(dtype)
        for dtype in dtypes
    ) or any(map(_has_64_bits, equations_in(eqn)))


@contextlib.contextmanager
def as_traced(eqn: Equation) -> Iterator[None]:
    """Opens the contexts that `eqn` was traced in. It records most; its types tell of one more."""
    with eqn.ctx.manager, jax.enable_x64(jax.config.jax_enable_x64 or _has_64_bits(eqn)):
        yield


def as_function(eqn: Equation) -> Callable[..., Any]:
    return lambda *args: eqn.primitive.bind(*args, **eqn.primitive.get_bind_params(eqn.params))


def _run(eqn: Equation, operands: Iterable[Any]) -> Any:
    try:
        return as_function(eqn)(*operands)
    except Exception as error:  # Under `jax.debug_nans`, JAX leaves this to its own entry points.
        if type(error).__name__ != "InternalFloatingPointError":
            raise
        name, kind = error.args
        raise FloatingPointError(f"invalid value ({kind}) encountered in {name}") from None


def evaluate(closed: Any, constants: Sequence[Any] | None = None) -> Iterator[tuple[int, Any]]:
    """Yields each result of a jaxpr without inputs, with its index, as soon as it is known."""
    jaxpr = opened(closed)
    values = dict(
        zip(jaxpr.constvars, closed.consts if constants is None else constants, strict=True)
    )
    last_uses = {atom: eqn for eqn in jaxpr.eqns for atom in eqn.invars if isinstance(atom, Var)}
    results: dict[Var, list[int]] = {}

    def read(atom: Atom) -> Any:
        return atom.val if isinstance(atom, Literal) else values[atom]

    for index, atom in enumerate(jaxpr.outvars):
        if isinstance(atom, Literal) or atom in values:
            yield index, jnp.asarray(read(atom)) if _is_numpy(read(atom)) else read(atom)
        else:
            results.setdefault(atom, []).append(index)
    for eqn in jaxpr.eqns:
        source = eqn.source_info
        names = source_info_util.current_name_stack() + source.name_stack
        with source_info_util.user_context(source.traceback, name_stack=names), as_traced(eqn):
            outputs = _run(eqn, map(read, eqn.invars))
        outputs = outputs if eqn.primitive.multiple_results else [outputs]
        for atom in eqn.invars:
            if isinstance(atom, Var) and last_uses[atom] is eqn:
                values.pop(atom, None)
        for var, value in zip(eqn.outvars, outputs, strict=True):
            if var in last_uses:
                values[var] = value
            yield from ((index, value) for index in results.get(var, ()))


def _is_numpy(value: Any) -> bool:
    """A jaxpr keeps some of JAX's arrays as Python's or NumPy's values."""
    return isinstance(value, np.ndarray | np.generic | int | float | complex)


def trace(function: Callable[..., Any], atoms: Iterable[Atom], like: Equation) -> Any:
    """On the types of `atoms`, as `like` was traced. Only its parameters set a precision."""
    with as_traced(like), own_settings(), jax.default_matmul_precision(None):
        return jax.make_jaxpr(function)(*(atom.aval for atom in atoms))


def within(eqn: Equation, action: Callable[[], Any]) -> Any:
    """Runs `action` where it can trace as the body of `eqn` was traced."""
    if eqn.primitive.name != "shard_map":
        return action()
    p, results = eqn.params, []
    mapped = jax.shard_map(
        lambda: results.append(action()),
        mesh=p["mesh"],
        in_specs=(),
        out_specs=jax.P(),
        axis_names=p["newly_manual_axes"],
        check_vma=p["check_vma"],
    )
    trace(mapped, (), eqn)
    return results[0]
