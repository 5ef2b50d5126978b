"""All that `accelerate` takes from the private parts of CPython, JAX, Flax and Equinox.

When a new release of one of them breaks it, the fix belongs here.
"""

import contextvars
import copy
import dis
import functools
import gc
import inspect
import itertools
import sys
from collections.abc import Callable, Iterable
from typing import Any, cast

import jax
import numpy as np
from jax.extend import linear_util
from jax.extend.core import find_top_trace, get_opaque_trace_state, jaxpr_as_fun

Equation = Any
Function = Callable[..., Any]

# CPython's heap.

referents, may_hold = gc.get_referents, gc.is_tracked
_MOST_SOUGHT_IN_C = 64  # `get_referrers` compares each reference with every object that it seeks.


def referrers(values: list[Any]) -> list[Any]:
    """All objects that hold one of them, but for that list. It searches the whole heap."""
    if len(values) <= _MOST_SOUGHT_IN_C:
        sought = tuple(values)
        return [o for o in gc.get_referrers(*sought) if o is not values and o is not sought]
    ids = set(map(id, values))
    return [
        o for o in gc.get_objects() if o is not values and not ids.isdisjoint(map(id, referents(o)))
    ]


def class_of_namespace(table: dict[Any, Any]) -> type | None:
    """CPython caches a class's attributes, and crashes if their dict changes behind its back."""
    if type(table) is not dict or "__doc__" not in table or "__spec__" in table:
        return None
    return next((o for o in referrers([table]) if issubclass(type(o), type)), None)


def public_name(kind: type) -> str:
    """That of the object which the user knows."""
    name = "ContextVar" if kind.__name__.startswith("hamt") else kind.__name__
    return "functools.lru_cache" if name == "_lru_cache_wrapper" else name


# CPython's bytecode.


def _is_inert(function: Any, may_call_itself: bool = True) -> bool:
    """Whether it can keep nothing and tell nobody, but for an error. So it may run for a trial."""
    if not inspect.isfunction(function):
        return False
    steps = [step.opname for step in dis.get_instructions(function)]
    if any(step.startswith(("STORE", "DELETE")) and "FAST" not in step for step in steps):
        return False
    calls = sum(a.startswith("CALL") and b != "RAISE_VARARGS" for a, b in itertools.pairwise(steps))
    outer = inspect.getclosurevars(function)
    seen = *outer.globals.values(), *outer.nonlocals.values()
    own = [v for v in seen if isinstance(v, jax.custom_vjp)]
    return not calls or (
        may_call_itself and calls == len(own) == 1 and _is_inert(own[0].fun, False)
    )


# JAX's traces.

_outer_states: contextvars.ContextVar[tuple[Any, ...]] = contextvars.ContextVar("outer", default=())
_copies: dict[Any, dict[Any, np.ndarray]] = {}  # of each running trace's constants


@functools.cache
def _hide_traces_from(nnx_tracers: Any) -> None:
    """nnx lets a trace change only the objects that it made. Ours passes for the one around it."""
    current = nnx_tracers.current_jax_trace

    def outer() -> Any:
        state = current()
        for own, around in reversed(_outer_states.get()):
            state = around if state == own else state
        return state

    nnx_tracers.current_jax_trace = outer


@functools.cache
def _copying_constants(kind: Any) -> type:
    """A jaxpr refers to NumPy's buffers, which may have changed by the time that it runs."""

    def new_const(trace: Any, aval: Any, value: Any, *rest: Any) -> Any:
        if isinstance(value, np.ndarray):
            copies, key = _copies[trace], (value.ctypes.data, value.strides, aval)
            if key not in copies or copies[key].tobytes() != value.tobytes():
                copies[key] = cast(Any, type(value))(np.array(value), aval)
            value = copies[key]
        return kind._new_const(trace, aval, value, *rest)

    return type(kind.__name__, (kind,), {"__slots__": (), "_new_const": new_const})


class Trace:
    """The trace of one `jax.make_jaxpr`, and its tracers that are still alive."""

    _trace: Any

    def __init__(self, function: Callable[[], None]) -> None:
        around = get_opaque_trace_state("nnx")
        if nnx_tracers := sys.modules.get("flax.nnx.tracers"):
            _hide_traces_from(nnx_tracers)

        # Each tracer refers to its trace's debug info. So the references to a copy of our own count
        # the tracers, and the heap need only be searched if some are missing.
        def traced() -> None:
            trace = self._trace = find_top_trace(())
            kind, debug_info = cast(Any, type(trace)), trace.frame.debug_info
            self._counter = copy.copy(debug_info)
            self._no_references = sys.getrefcount(self._counter)
            trace.__class__, trace.frame.debug_info = _copying_constants(kind), self._counter
            states = _outer_states.set(
                (*_outer_states.get(), (get_opaque_trace_state("nnx"), around))
            )
            _copies[trace] = {}
            try:
                function()
            finally:
                trace.__class__, trace.frame.debug_info = kind, debug_info
                _outer_states.reset(states)
                del _copies[trace]

        self.jaxpr = jax.make_jaxpr(traced)()

    @property
    def tracer_count(self) -> int:
        return sys.getrefcount(self._counter) - self._no_references

    def tracers_among(self, objects: Iterable[Any]) -> list[Any]:
        found = [
            o for o in objects if issubclass(type(o), jax.core.Tracer) and o._trace is self._trace
        ]
        for tracer in found:
            tracer.parent = None  # It would keep all that it was computed from alive.
        return found

    def tracers(self) -> list[Any]:
        """It searches the whole heap."""
        self.tracers_among(referrers([self._trace]))
        gc.collect()  # A value that only garbage holds does not count.
        return self.tracers_among(referrers([self._trace]))

    @staticmethod
    def atom_of(tracer: Any) -> Any:
        return tracer.val


def is_eager() -> bool:
    """Whether what runs now is computed at once. `grad` and `vmap` do not change that."""
    trace = find_top_trace(())
    while type(trace).__name__ in ("JVPTrace", "LinearizeTrace", "JaxprTrace", "BatchTrace"):
        trace = cast(Any, trace).parent_trace
    return type(trace).__name__ == "EvalTrace"


def is_recording() -> bool:
    """Whether the innermost transformation is a `Trace`."""
    return find_top_trace(()) in _copies


def is_under_vmap() -> bool:
    """Whether the innermost transformation is a `vmap`."""
    return type(find_top_trace(())).__name__ == "BatchTrace"


def is_mapped(value: Any) -> bool:
    """Whether it varies along the axis of that `vmap`."""
    return cast(Any, find_top_trace(())).to_batch_info(value)[1] is not None


def is_nnx_pytree(kind: Any) -> bool:
    return bool(kind._pytree__is_pytree)


# Jitted functions.

_SAME_IN_JIT = (
    *("static_argnums", "static_argnames", "donate_argnums", "donate_argnames"),
    *("device", "backend", "keep_unused", "inline"),
)
# The classes of nnx.jit and equinox.filter_jit, and the attribute that holds their `jax.jit`.
_HOLDERS_OF_JIT = {
    "JitWrapped": "jitted_fn",
    "SimpleJitWrapped": "jitted_fn",
    "_JitWrapper": "_cached",
}


def _is_jitted(fn: Any) -> bool:
    """Not for one that has been through pickle, which forgets how it was made."""
    return type(fn).__name__ == "PjitFunction" and hasattr(fn, "_jit_info")


def _jitted_again(jitted: Any, fn: Function, wrap: Callable[[Function], Function]) -> Any:
    """`wrap(fn)`, under a `jit` like that one. None for one with layouts, which is rare."""
    info = jitted._jit_info
    if any(info.in_layouts_leaves) or any(info.out_layouts_leaves):
        return None
    jit = functools.partial(
        jax.jit,
        in_shardings=info.in_shardings_treedef.unflatten(info.in_shardings_leaves),
        out_shardings=info.out_shardings_treedef.unflatten(info.out_shardings_leaves),
        **{name: getattr(info, name) for name in _SAME_IN_JIT},
    )
    shardings = *info.in_shardings_leaves, *info.out_shardings_leaves
    if any(isinstance(one, jax.sharding.Sharding | jax.P) for one in shardings):
        fn = jit(fn)  # The wrapper must see how samples are split.
    return jit(wrap(fn), compiler_options=dict(info.compiler_options_kvs) or None)


def wrapped_below_jit(fn: Any, wrap: Callable[[Function], Function]) -> Function:
    """`wrap(fn)`. If `fn` is jitted, the wrapper goes inside, and so runs only when that traces."""
    if _is_jitted(fn):
        return _jitted_again(fn, fn._fun, wrap) or wrap(fn)
    attribute = _HOLDERS_OF_JIT.get(type(fn).__name__, "")
    if not _is_jitted(jitted := getattr(fn, attribute, None)):
        return wrap(fn)
    holder, inner = copy.copy(fn), cast(Any, jitted)._fun
    if getattr(inner, "ctxtag", None) is fn:  # By this, nnx finds the objects of the call.
        inner = copy.copy(inner)
        inner.ctxtag = holder
    vars(holder)[attribute] = _jitted_again(jitted, inner, wrap)
    return holder if vars(holder)[attribute] else wrap(fn)


# JAX's equations. With `jax_remat3`, `jax_custom_jvp3` or `jax_custom_vjp3`, a call is an object in
# one parameter of `call_hi_primitive`. These functions show it in the older form.

_OLDER_NAMES = {
    "CustomJVPTraced": "custom_jvp_call",
    "CustomVJPTraced": "custom_vjp_call",
    "RematTraced": "checkpoint",
    "CheckpointName": "name",
}


def _object_of(eqn: Equation) -> Any:
    return eqn.params["_prim"] if eqn.primitive.name == "call_hi_primitive" else None


def has_objects(eqns: Iterable[Equation]) -> bool:
    """A jaxpr must say so, or JAX does not expand them before it lowers it."""
    return any(e.primitive.is_high(*(atom.aval for atom in e.invars), **e.params) for e in eqns)


def without_objects(jaxpr: Any) -> Any:
    if not jaxpr.is_high:
        return jaxpr
    traced: Any = jax.jit(jaxpr_as_fun(jaxpr)).trace(*jaxpr.in_avals)
    return traced.lojax.jaxpr


def name_of(eqn: Equation) -> str:
    if (call := _object_of(eqn)) is None:
        return eqn.primitive.name
    return _OLDER_NAMES.get(type(call).__name__, type(call).__name__)


def params_of(eqn: Equation) -> dict[str, Any]:
    if (call := _object_of(eqn)) is None:
        return eqn.params
    params = dict(call.params)
    if isinstance(params.get("traced"), jax.stages.Traced):
        params["call_jaxpr"] = params.pop("traced").jaxpr
    return params


def with_params(eqn: Equation, params: dict[str, Any]) -> Equation:
    if (call := copy.copy(_object_of(eqn))) is None:
        return eqn.replace(params=params)
    call.params = dict(params)
    if body := call.params.pop("call_jaxpr", None):
        traced = call.params["traced"] = copy.copy(call.traced)
        traced._params = traced._params | {"jaxpr": body}
        traced._lojax = traced._closure_converted = None
    vars(call).update(call.params)
    return eqn.replace(params={"_prim": call})


def jvp_jaxpr_of(eqn: Equation) -> Any:
    """A `custom_jvp`'s rule, from all operands and their tangents. None if it closes over any."""
    if (call := _object_of(eqn)) is None:
        if eqn.params["num_consts"]:
            return None
        jaxpr, constants, _ = eqn.params["jvp_jaxpr_fun"].call_wrapped(*[False] * len(eqn.invars))
    else:
        jaxpr = jax.make_jaxpr(call.jvp)(call.in_avals, call.in_avals)
        constants = call.in_avals[0] or jaxpr.consts
    return None if constants else jaxpr


def _users_functions(rule: Any) -> list[Any]:
    """From inside JAX's wrappers."""
    rule = rule.f if isinstance(rule, linear_util.WrappedFun) else rule
    if not inspect.isfunction(rule) or not rule.__code__.co_filename.startswith(jax.__path__[0]):
        return [rule]
    held = inspect.getclosurevars(rule).nonlocals.values()
    inner = (v for v in held if inspect.isfunction(v) or isinstance(v, linear_util.WrappedFun))
    return [function for one in inner for function in _users_functions(one)]


def has_inert_rules(eqn: Equation) -> bool:
    """Of a `custom_vjp`. Those of a hook on gradients are not."""
    params = params_of(eqn)
    rules = map(_users_functions, (params.get("fwd_jaxpr_thunk") or params["fwd"], params["bwd"]))
    return all(found and all(map(_is_inert, found)) for found in rules)


def with_rules(eqn: Equation, of_jaxpr: Function, of_call: Function) -> Equation:
    """Wraps the rules of a `custom_jvp` or a `custom_vjp`, which JAX runs only when it needs them.

    Both wrappers take a function of no arguments. `of_jaxpr`'s gives a jaxpr and more, in a tuple.
    """

    def wrapped(rule: Any, wrapper: Function) -> Any:
        if callable(rule):
            return functools.wraps(rule)(lambda *args: wrapper(lambda: rule(*args)))
        return linear_util.wrap_init(
            lambda *args: wrapper(lambda: rule.call_wrapped(*args)), debug_info=rule.debug_info
        )

    params = params_of(eqn)
    wrappers = dict.fromkeys(("jvp_jaxpr_fun", "fwd_jaxpr_thunk"), of_jaxpr)
    wrappers |= dict.fromkeys(("jvp_rule", "fwd", "bwd"), of_call)
    rules = {name: wrapped(params[name], wrappers[name]) for name in wrappers.keys() & params}
    return with_params(eqn, params | rules)
