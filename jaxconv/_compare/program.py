"""A user's step as a compiled function of flat arrays, which can run any number of times."""

import collections
import inspect
import re
import sys
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import jax
import numpy as np

from jaxconv._explain.api import as_call


def _is_array(leaf: Any) -> bool:
    is_numeric = isinstance(leaf, np.ndarray) and leaf.dtype.kind not in "OSUMm"
    return is_numeric or isinstance(leaf, jax.Array)


def _type_of(array: Any) -> tuple[Any, ...]:
    return array.shape, jax.dtypes.canonicalize_dtype(array.dtype, allow_extended_dtype=True)


def paired(inputs: dict[int, Any], outputs: Sequence[Any]) -> dict[int, int]:
    """For an input, the output that may be its next value: those of one type pair up in order."""
    waiting = collections.defaultdict[Any, collections.deque[int]](collections.deque)
    for index, output in enumerate(outputs):
        waiting[_type_of(output)].append(index)
    return {
        i: queue.popleft() for i, array in inputs.items() if (queue := waiting[_type_of(array)])
    }


def _named(function: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> dict[str, Any]:
    try:
        return dict(inspect.signature(function).bind(*args, **kwargs).arguments)
    except (TypeError, ValueError):
        return {"args": args, **kwargs}


def _arrays_by_name(name: str, tree: Any) -> dict[str, Any]:
    leaves = jax.tree.leaves_with_path(tree)
    return {name + jax.tree_util.keystr(path): leaf for path, leaf in leaves if _is_array(leaf)}


class Call:
    """A step and its arguments. Each trace gets objects of its own, so theirs never change."""

    def __init__(self, step: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
        call = as_call(step, args, kwargs)
        self._merge: Callable[[Any], Any] = lambda call: call
        nnx = sys.modules.get("flax.nnx")
        if nnx and any(
            isinstance(node, nnx.Pytree)
            for node in jax.tree.leaves(call, lambda node: isinstance(node, nnx.Pytree))
        ):  # Unlike a pytree, its graph knows which objects are shared.
            graph, call = nnx.split(call)
            self._merge = lambda state: nnx.merge(graph, state, copy=True)
        self._leaves, self._tree = jax.tree.flatten(call)
        for leaf in self._leaves:
            if isinstance(leaf, jax.ShapeDtypeStruct):
                raise TypeError(f"step is run, so its arguments must have values, got {leaf!r}")
        self.arrays = list(filter(_is_array, self._leaves))

    def __call__(self, *arrays: jax.Array) -> dict[str, jax.Array]:
        """The step's results, and what it has changed in its arguments, by name."""
        given = iter(arrays)
        leaves = [next(given) if _is_array(leaf) else leaf for leaf in self._leaves]
        function, args, kwargs = self._merge(jax.tree.unflatten(self._tree, leaves))
        results = _arrays_by_name("result", function(*args, **kwargs))
        unchanged = set(map(id, arrays))
        for name, argument in _named(function, args, kwargs).items():
            found = _arrays_by_name(name, argument).items()
            results |= {path: array for path, array in found if id(array) not in unchanged}
        return results


def _donated(jaxpr: Any) -> list[int]:
    """The inputs that the step's own `jit` would take over."""
    given = {
        id(var)
        for eqn in jaxpr.eqns
        for var, is_donated in zip(eqn.invars, eqn.params.get("donated_invars", ()), strict=False)
        if is_donated
    }
    return [index for index, var in enumerate(jaxpr.jaxpr.invars) if id(var) in given]


class Memory(NamedTuple):
    """In bytes, as XLA counts them."""

    arguments: int
    temporaries: int
    results: int  # without those that take an argument's place


class Program:
    """It is traced and compiled under the options that hold when it is made."""

    def __init__(self, call: Call) -> None:
        self.names: list[str] = []

        def flat(*arrays: jax.Array) -> list[jax.Array]:
            results = call(*arrays)
            self.names = list(results)
            return list(results.values())

        self.jaxpr = jax.make_jaxpr(flat)(*call.arrays)
        self._donated = _donated(self.jaxpr)
        jitted = jax.jit(flat, donate_argnums=self._donated, keep_unused=True)
        self._lowered = jitted.lower(*call.arrays)
        self._compiled = self._lowered.compile()
        sizes: Any = self._compiled.memory_analysis()
        self.memory = Memory(
            sizes.argument_size_in_bytes,
            sizes.temp_size_in_bytes,
            sizes.output_size_in_bytes - sizes.alias_size_in_bytes,
        )

    @property
    def has_kernels(self) -> bool:
        return "custom_call @jaxconv_" in self._lowered.as_text()

    @property
    def has_fp8(self) -> bool:
        return bool(re.search(r"custom_call @jaxconv_conv.*\bfp8 = 1", self._lowered.as_text()))

    def repeating(self, arrays: Sequence[Any]) -> Callable[[], list[jax.Array]]:
        """Each call runs the step. What it donates is replaced by its results, as in training."""
        shardings = self._compiled.input_shardings[0]

        def placed(index: int) -> jax.Array:
            # Even with `may_alias=False`, one shard can be the caller's own buffer.
            array = jax.device_put(arrays[index], shardings[index])
            return array.copy() if index in self._donated else array

        inputs = jax.block_until_ready(list(map(placed, range(len(arrays)))))
        carried = paired({i: inputs[i] for i in self._donated}, self.jaxpr.out_avals)
        laid_out = self._compiled.output_shardings
        carried = {
            i: o
            for i, o in carried.items()
            if laid_out[o].is_equivalent_to(shardings[i], inputs[i].ndim)
        }
        spent: list[int] = []

        def run() -> list[jax.Array]:
            for index in spent:
                inputs[index] = placed(index)
            outputs = self._compiled(*inputs)
            for index, output in carried.items():
                inputs[index] = outputs[output]
            spent[:] = (index for index in self._donated if index not in carried)
            return outputs

        return run
