"""Finds the steps around a norm that its kernels can do."""

from jaxconv._graph.match import elementwise
from jaxconv._graph.match.chains import Chain
from jaxconv._graph.match.elementwise import Side
from jaxconv._norm.problem import NormProblem
from jaxconv._stages.activations import coefficients_of


def before(chain: Chain, parameter_axes: list[int]) -> Side:
    steps = []
    while found := chain.past("add", False, parameter_axes):
        chain = found[0]
        steps.append(("input_bias", found[1]))
    return Side(chain.in_16_bits(onward=False), steps)


def after(
    chain: Chain, parameter_axes: list[int], problem: NormProblem, takes_expression: bool
) -> Side:
    steps = []

    def take(name: str, primitive: str, axes: list[int] | None) -> bool:
        nonlocal chain
        if found := chain.past(primitive, True, axes):
            chain = found[0]
            steps.append((name, found[1]))
        return bool(found)

    activation = problem.activation
    if not activation and "residual" not in problem.input_names:
        while take("scale", "mul", parameter_axes) or take("bias", "add", parameter_axes):
            pass
        take("residual", "add", None)
    if not activation:
        axes = parameter_axes if takes_expression else None
        chain, activation, coefficients = elementwise.behind(chain, axes)
        steps += zip(coefficients_of(activation), coefficients, strict=True)
    return Side(chain.in_16_bits(onward=True), steps, activation)
