"""An activation without a name: any elementwise function of z and a few coefficients, as data.

`Expression.formula` keeps JAX's custom derivative rules, so that plain JAX can differentiate it to
any order. The kernels get straight-line text; csrc/runtime/expression.h has that format.
"""

import dataclasses
import functools
import math
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import jax
import numpy as np
from jax import lax

from jaxconv._sharding.types import broadcast_like

# Each has one value per channel, as a bias does.
COEFFICIENTS = tuple(f"coefficient{i}" for i in range(4))


def _with_bell(function: Callable[[jax.Array], jax.Array], sign: int) -> Callable[..., jax.Array]:
    """erf or erfc. JAX's own derivative takes a float's bits apart, which no step does."""
    wrapped = jax.custom_jvp(lambda x: function(x))
    wrapped.defjvps(lambda dx, _, x: dx * (sign * 2 / math.sqrt(math.pi)) * lax.exp(-x * x))
    return wrapped


# By their primitives' names. csrc/device/program.h has the same.
OPERATIONS: dict[str, Callable[..., jax.Array]] = {
    name: getattr(
        lax, {"and": "bitwise_and", "or": "bitwise_or", "not": "bitwise_not"}.get(name, name)
    )
    for name in """
    add sub mul div pow max min neg abs sign sqrt rsqrt exp exp2 expm1 log log1p logistic tanh
    sin cos atan eq ne lt le gt ge and or not select_n
    """.split()  # noqa: SIM905
} | {"erf": _with_bell(lax.erf, 1), "erfc": _with_bell(lax.erfc, -1)}
# These differ from a combination of those only by their derivatives.
OF_DERIVATIVES: dict[str, Callable[..., jax.Array]] = {
    "clamp": lax.clamp,
    "stop_gradient": lax.stop_gradient,
}
CONSTANT = "constant"  # Its operand is the bits of a float32.
SELF = "self"  # Within a custom rule, the function that it belongs to.


class Step(NamedTuple):
    operation: "str | Custom"
    operands: tuple[int, ...]


class Formula(NamedTuple):
    """Values are numbered: the inputs, and then one for each step."""

    inputs: int
    steps: tuple[Step, ...]
    results: tuple[int, ...]


class Custom(NamedTuple):
    """A `jax.custom_jvp` function."""

    value: Formula
    rule: Formula  # from the operands and their tangents to the value and its tangent


@dataclasses.dataclass(frozen=True)
class Expression:
    formula: Formula = dataclasses.field(repr=False)  # of z and the coefficients
    forward_text: str
    backward_text: str = dataclasses.field(repr=False)
    has_gradient: tuple[bool, ...] = dataclasses.field(repr=False)  # for each coefficient

    @property
    def coefficients(self) -> tuple[str, ...]:
        return COEFFICIENTS[: self.formula.inputs - 1]

    def __call__(self, z: jax.Array, *coefficients: jax.Array) -> jax.Array:
        spread = [broadcast_like(value.astype(z.dtype), jax.typeof(z)) for value in coefficients]
        return evaluate(self.formula, [z, *spread])[0]


def evaluate(
    formula: Formula, inputs: Sequence[jax.Array], own: Custom | None = None
) -> list[jax.Array]:
    """On inputs of one type. `own` is the function whose rule it is."""
    values = list(inputs)
    for operation, operands in formula.steps:
        if operation == CONSTANT:
            values.append(lax.full_like(inputs[0], np.uint32(operands[0]).view(np.float32)))
            continue
        function = own if operation == SELF else operation
        assert function
        run = (
            _with_rule(function)
            if isinstance(function, Custom)
            else (OPERATIONS | OF_DERIVATIVES)[function]
        )
        values.append(run(*(values[i] for i in operands)))
    return [values[i] for i in formula.results]


@functools.lru_cache(64)
def _with_rule(custom: Custom) -> Callable[..., jax.Array]:
    function = jax.custom_jvp(lambda *inputs: evaluate(custom.value, inputs)[0])

    @function.defjvp
    def rule(primals: Any, tangents: Any) -> tuple[jax.Array, jax.Array]:
        value, tangent = evaluate(custom.rule, primals + tangents, custom)
        return value, tangent

    return function
