"""Translates elementwise equations into a `Formula`, and that into the kernels' text."""

import functools
from collections.abc import Iterable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.extend.core import Literal

from jaxconv._core.contexts import own_settings
from jaxconv._graph.internals import jvp_jaxpr_of, name_of, params_of
from jaxconv._graph.match.jaxprs import Equation, as_traced, opened
from jaxconv._sharding.types import spec_of
from jaxconv._stages.expression import (
    COEFFICIENTS,
    CONSTANT,
    OF_DERIVATIVES,
    OPERATIONS,
    SELF,
    Custom,
    Expression,
    Formula,
    Step,
    evaluate,
)

# The kernels' limits, as in csrc/device/program.h.
MOST_STEPS, _MOST_CONSTANTS = 96, 16
_MOST_NESTED_CALLS = 8
_MOST_POWER = 8  # that is written out as products


class Untranslatable(Exception):
    pass


class Translator:
    """Collects steps, each only once. Its values are their numbers."""

    def __init__(
        self, inputs: int, keeps_rules: bool = True, depth: int = 0, own: Any = None
    ) -> None:
        self.inputs, self.steps = inputs, dict[Step, int]()
        self._keeps_rules, self._depth = keeps_rules, depth
        self._own = own  # the name and the value of the function whose rule this is

    def add(self, operation: str | Custom, *operands: int) -> int:
        if len(self.steps) > 4 * MOST_STEPS:
            raise Untranslatable
        return self.steps.setdefault(Step(operation, operands), self.inputs + len(self.steps))

    def constant(self, value: Any) -> int:
        with np.errstate(over="ignore"):
            return self.add(CONSTANT, int(np.float32(value).view(np.uint32)))

    def _constant_of(self, value: int) -> np.float32 | None:
        step = list(self.steps)[value - self.inputs] if value >= self.inputs else None
        return (
            np.uint32(step.operands[0]).view(np.float32)
            if step and step.operation == CONSTANT
            else None
        )

    def formula(self, results: Iterable[int], inputs: int | None = None) -> Formula:
        """Without the steps that the results do not need, and with only the first `inputs`."""
        results = tuple(results)
        live = set(results)
        for (operation, operands), value in reversed(self.steps.items()):
            live.update(operands if value in live and operation != CONSTANT else ())
        inputs = self.inputs if inputs is None else inputs
        kept = {value: step for step, value in self.steps.items() if value in live}
        new = {old: number for number, old in enumerate([*range(inputs), *kept])}
        steps = (
            step
            if step.operation == CONSTANT
            else Step(step.operation, tuple(new[i] for i in step.operands))
            for step in kept.values()
        )
        return Formula(inputs, tuple(steps), tuple(new[i] for i in results))

    def equation(self, eqn: Equation, operands: Sequence[int]) -> list[int]:
        name, params = name_of(eqn), params_of(eqn)
        if (
            eqn.effects
            or params.get("accuracy")
            or any(v.aval.dtype.itemsize > 4 for v in eqn.outvars if hasattr(v.aval, "dtype"))
        ):
            raise Untranslatable
        if name == "jit":
            return self.jaxpr(params["jaxpr"], operands)
        if name == "custom_jvp_call":
            return self._custom(eqn, operands)
        if name == "convert_element_type":
            return [
                self._converted(operands[0], eqn.invars[0].aval.dtype, eqn.outvars[0].aval.dtype)
            ]
        if name in ("copy", "pvary", "reshard", "broadcast_in_dim", "reduce_sum"):
            before, after = (
                (v.aval.shape, spec_of(v.aval)) for v in (eqn.invars[0], eqn.outvars[0])
            )
            is_constant = self._constant_of(operands[0]) is not None
            if before == after or (is_constant and name != "reduce_sum"):
                return [operands[0]]
        if name == "one_minus_square":
            one = self.constant(1)
            return [
                self.add("mul", self.add("sub", one, *operands), self.add("add", one, *operands))
            ]
        if name in ("integer_pow", "square"):
            return [self._power(operands[0], params.get("y", 2))]
        name = name.removesuffix("_any")
        logical = len(operands) if name in ("and", "or", "not") else int(name == "select_n")
        fits = (
            all(
                atom.aval.dtype == bool
                if i < logical
                else jnp.issubdtype(atom.aval.dtype, jnp.floating)
                for i, atom in enumerate(eqn.invars)
            )
            if name in OPERATIONS | OF_DERIVATIVES
            else False
        )
        # Truth values that are constants would be floats in plain JAX.
        if not fits or any(self._constant_of(value) is not None for value in operands[:logical]):
            raise Untranslatable
        return [self.add(name, *operands)]

    def jaxpr(self, closed: Any, operands: Sequence[int]) -> list[int]:
        jaxpr = opened(closed)
        if jaxpr.constvars or self._depth == _MOST_NESTED_CALLS:
            raise Untranslatable
        values = dict(zip(jaxpr.invars, operands, strict=True))

        def read(atom: Any) -> int:
            if isinstance(atom, Literal) and (np.ndim(atom.val) or np.iscomplexobj(atom.val)):
                raise Untranslatable
            return self.constant(atom.val) if isinstance(atom, Literal) else values[atom]

        self._depth += 1
        for eqn in jaxpr.eqns:
            values.update(
                zip(eqn.outvars, self.equation(eqn, list(map(read, eqn.invars))), strict=True)
            )
        self._depth -= 1
        return list(map(read, jaxpr.outvars))

    def _converted(self, value: int, source: np.dtype, target: np.dtype) -> int:
        """A narrowing cast is a rounding that the user asked for. Only a constant may have one."""
        if not jnp.issubdtype(target, jnp.floating):
            raise Untranslatable
        if (known := self._constant_of(value)) is not None:
            with np.errstate(over="ignore"):
                return self.constant(known.astype(target))
        if source == np.bool_:
            return self.add("select_n", value, self.constant(0), self.constant(1))
        if source != target and not (jnp.issubdtype(source, jnp.floating) and target == np.float32):
            raise Untranslatable
        return value

    def _power(self, value: int, power: int) -> int:
        if abs(power) > _MOST_POWER:
            raise Untranslatable
        if power == 0:
            return self.constant(1)
        product = functools.reduce(functools.partial(self.add, "mul"), [value] * abs(power))
        return product if power > 0 else self.add("div", self.constant(1), product)

    def _custom(self, eqn: Equation, operands: Sequence[int]) -> list[int]:
        body, count = params_of(eqn)["call_jaxpr"], len(operands)
        if not self._keeps_rules:
            return self.jaxpr(body, operands)
        floats = (jnp.issubdtype(v.aval.dtype, jnp.floating) for v in (*eqn.invars, *eqn.outvars))
        if len(eqn.outvars) != 1 or not all(floats):
            raise Untranslatable
        inner = Translator(count, False, self._depth + 1)
        own = opened(body).debug_info.func_src_info, inner.formula(inner.jaxpr(body, range(count)))
        if own == self._own:
            return [self.add(SELF, *operands)]
        with as_traced(eqn), own_settings():
            rule = jvp_jaxpr_of(eqn)
        if rule is None:
            raise Untranslatable
        inner = Translator(2 * count, True, self._depth + 1, own)
        return [
            self.add(Custom(own[1], inner.formula(inner.jaxpr(rule, range(2 * count)))), *operands)
        ]


def _for_kernels(function: Any) -> Formula:
    """In their own operations. `function` takes z, dy and all the coefficients."""
    inputs = 2 + len(COEFFICIENTS)
    translator = Translator(inputs, keeps_rules=False)
    traced = jax.make_jaxpr(function)(*[jax.ShapeDtypeStruct((), np.float32)] * inputs)
    with_derivatives = translator.formula(translator.jaxpr(traced, range(inputs)))

    plain, values = Translator(inputs), list(range(inputs))
    for operation, operands in with_derivatives.steps:
        read = list(operands) if operation == CONSTANT else [values[i] for i in operands]
        if operation == "clamp":
            values.append(plain.add("min", plain.add("max", read[1], read[0]), read[2]))
        else:
            values.append(read[0] if operation == "stop_gradient" else plain.add(operation, *read))
    return plain.formula(values[i] for i in with_derivatives.results)


def _follow_dy(gradients: Formula) -> list[bool]:
    """For each of them. The others are symbolic zeros in stock."""
    reached = {1}
    for value, (operation, operands) in enumerate(gradients.steps, gradients.inputs):
        if operation != CONSTANT and reached.intersection(operands):
            reached.add(value)
    return [result in reached for result in gradients.results]


def _text(formula: Formula) -> str:
    _, steps, results = formula
    steps = steps or (Step(CONSTANT, (0,)),)  # The format needs one.
    if (
        len(steps) > MOST_STEPS
        or sum(step.operation == CONSTANT for step in steps) > _MOST_CONSTANTS
    ):
        raise Untranslatable
    statements = [(1,), *((name, *operands) for name, operands in steps), ("return", *results)]
    return "; ".join(" ".join(map(str, words)) for words in statements)


@functools.lru_cache(256)
def expression_of(formula: Formula) -> Expression | None:
    """None if it, or its derivative by JAX's own rules, is beyond the kernels.

    Also if z gets no gradient. A call would give it zeros, for all earlier layers to work on.
    """

    def value(*inputs: jax.Array) -> jax.Array:
        return evaluate(formula, inputs[: formula.inputs])[0]

    def gradients(z: jax.Array, dy: jax.Array, *coefficients: jax.Array) -> Any:
        return jax.vjp(value, z, *coefficients)[1](dy)[: formula.inputs]

    try:
        with own_settings():
            forward = _for_kernels(lambda z, _, *rest: value(z, *rest))
            backward = _for_kernels(gradients)
        has_dz, *trained = _follow_dy(backward)
        texts = _text(forward), _text(backward)
        return Expression(formula, *texts, tuple(trained)) if has_dz else None
    except Untranslatable:
        return None
