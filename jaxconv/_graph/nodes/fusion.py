"""What every node becomes: a function, in place of some equations."""

from collections.abc import Callable, Collection, Sequence
from typing import Any, NamedTuple, Protocol

import jax
from jax.custom_derivatives import SymbolicZero
from jax.extend.core import Var

from jaxconv._core.notes import expected_platform
from jaxconv._core.options import Options
from jaxconv._graph.match.jaxprs import Atom, Equation

Function = Callable[..., Any]


class Node(Protocol):
    @property
    def claims(self) -> Sequence[Equation]:
        """The equations that it stands for. No two nodes share one."""

    @property
    def inputs(self) -> Sequence[Atom]: ...

    def fusions(self) -> Sequence["Fusion"]: ...


class Fusion(NamedTuple):
    """`function` of `inputs` gives `outputs`, in place of `eqns`."""

    op: Equation
    eqns: Sequence[Equation]
    inputs: Sequence[Atom]
    outputs: Sequence[Var]
    function: Function
    held: Sequence[Equation] = ()  # They read an output too early, so they move behind it.

    @property
    def claims(self) -> Sequence[Equation]:
        return (*self.eqns, *self.held)

    def fusions(self) -> Sequence["Fusion"]:
        return [self]

    def __call__(self, *arrays: jax.Array) -> Any:
        """JAX adds up an array's gradients from its last reader to its first, and rounds each sum.

        Where x is the residual too, the copy keeps that order. XLA drops it.
        """
        if any(atom is self.inputs[0] for atom in self.inputs[1:]):
            return self.function(arrays[0].copy(), *arrays[1:])
        return self.function(*arrays)


def compiles_expressions(options: Options) -> bool:
    """Elsewhere they are interpreted, which is for those who insist on the kernels."""
    return options.implementation == "native" or expected_platform() == "cuda"


def unless_differentiated(
    whole: Function, in_parts: Function, when: Callable[[Collection[int]], bool] = bool
) -> Function:
    """`whole`, but under differentiation the same values from `in_parts`.

    `when` decides that, from the positions of the arguments that are differentiated.
    """

    def rule(primals: Any, tangents: Any) -> Any:
        live = {i: t for i, t in enumerate(tangents) if not isinstance(t, SymbolicZero)}
        chosen = in_parts if when(live) else whole

        def of_live(some: dict[int, jax.Array]) -> Any:
            return chosen(*(some.get(i, value) for i, value in enumerate(primals)))

        return jax.jvp(of_live, ({i: primals[i] for i in live},), (live,))

    function = jax.custom_jvp(lambda *arrays: whole(*arrays))
    function.defjvp(rule, symbolic_zeros=True)
    return function
