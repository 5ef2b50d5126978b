"""Carries the mutations of nnx's objects across a trace."""

import functools
import inspect
import operator
import sys
from collections.abc import Callable
from typing import Any

import jax

_TAG = "jaxconv"

Runner = Callable[[Callable[[], Any]], Any]


def as_call(function: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> tuple[Any, ...]:
    """The same call, with the objects that `function` is bound to among its arguments."""
    if type(function) is functools.partial:
        return as_call(function.func, (*function.args, *args), function.keywords | kwargs)
    if inspect.ismethod(function):
        return as_call(function.__func__, (function.__self__, *args), kwargs)
    return function, args, kwargs


def _call(call: tuple[Any, ...]) -> Any:
    function, args, kwargs = call
    return function(*args, **kwargs)


def _differs(state: Any, old_leaves: list[Any], old_tree: Any) -> bool:
    leaves, tree = jax.tree.flatten(state)
    return tree != old_tree or any(map(operator.is_not, leaves, old_leaves))


def run_with_state(run: Runner, call: tuple[Any, ...]) -> Any:
    """`run` traces a function of no arguments, and returns its result."""
    nnx: Any = sys.modules.get("flax.nnx")

    def is_stateful(value: Any) -> bool:
        return nnx is not None and isinstance(value, nnx.Pytree | nnx.Variable)

    leaves, tree = jax.tree.flatten(call, is_stateful)
    objects = {i: leaf for i, leaf in enumerate(leaves) if is_stateful(leaf)}
    if not objects:
        return run(functools.partial(_call, call))

    # nnx lets a trace change only its own objects, so they are rebuilt inside and updated after.
    with nnx.update_context(_TAG):
        pure = nnx.to_tree(objects, ctxtag=_TAG)

        def on_copies() -> Any:
            copies = nnx.from_tree(pure, ctxtag=_TAG, is_inner=True)
            before = {i: jax.tree.flatten(nnx.split(copy)) for i, copy in copies.items()}
            result = _call(
                jax.tree.unflatten(tree, [copies.get(i, v) for i, v in enumerate(leaves)])
            )
            # The others may belong to an outer trace, which forbids even an update in vain.
            changed = [copy for i, copy in copies.items() if _differs(nnx.split(copy), *before[i])]
            return nnx.to_tree((changed, result), ctxtag=_TAG)

        return nnx.from_tree(run(on_copies), ctxtag=_TAG, is_inner=False)[1]
