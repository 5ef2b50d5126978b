"""What follows a convolution, through any casts that end in its own dtype:

    relu(y + bias + skip)

becomes the call's bias, residual and activation. scaling.py adds what multiplies y first.
"""

import dataclasses
from typing import Any

import numpy as np

from jaxconv._conv import canonical
from jaxconv._core.options import Options
from jaxconv._graph.fuse import scaling
from jaxconv._graph.match import elementwise, readers
from jaxconv._graph.match.chains import Chain
from jaxconv._graph.match.expressions import is_maximum_with_zero
from jaxconv._graph.match.graph import Graph
from jaxconv._graph.match.jaxprs import Equation
from jaxconv._graph.nodes.conv import Conv
from jaxconv._graph.nodes.conv_stages import Ending, channels_of, is_depthwise
from jaxconv._graph.nodes.fusion import compiles_expressions
from jaxconv._stages.activations import coefficients_of


def _endings(first: Ending, eqn: Equation, takes_expression: bool) -> list[Ending]:
    """Ever longer ones."""
    dtype, result, wanted = eqn.invars[0].aval.dtype, eqn.outvars[0].aval.dtype, dict[str, Any]()
    if result in (dtype, np.float32) and not first.steps:
        wanted["bias"] = channels_of(eqn)[:1], (dtype, np.float32)
    # No engine adds a residual to a depthwise or a transposed convolution.
    if not is_depthwise(eqn) and set(eqn.params["lhs_dilation"]) == {1}:
        wanted["residual"] = None, (result,)

    endings = [first]
    for name in (*wanted, *wanted):  # in either order
        last, (axes, dtypes) = endings[-1], wanted[name]
        found = name not in last.stages and last.chain.past("add", True, axes)
        if found and found[1].atom.aval.dtype in dtypes:
            endings.append(Ending(found[0], [*last.steps, (name, "add", found[1])]))
    # The engines may round what they have so far before they add a residual, and before they
    # activate. That must be no worse than the rounding of the convolution's own result.
    endings = [one for one in endings if one.chain.dtype == result or not {"residual"} < one.stages]
    chain, steps = endings[-1][:2]
    axes = channels_of(eqn)[:1] if takes_expression else None
    activated, activation, coefficients = elementwise.behind(chain, axes)
    names = coefficients_of(activation)
    idle = chain.past_idle(onward=True)
    if activation == "relu" or (activation and (activated.dtype == result or not steps)):
        endings.append(
            Ending(
                activated,
                [*steps, *((n, "add", c) for n, c in zip(names, coefficients, strict=True))],
                activation,
            )
        )
    elif (step := idle.neighbour(onward=True)) and is_maximum_with_zero(idle.graph, step, idle.var):
        endings.append(Ending(idle.across(step, step.outvars[0]), steps, "relu", True))
    return endings


def _is_better_left(ending: Ending, eqn: Equation, always: bool) -> bool:
    """Whether XLA would do what is only per channel inside a kernel that it runs anyway."""
    if ending.activation or not ending.steps or "residual" in ending.stages:
        return False
    graph, var = ending.chain.graph, ending.chain.var
    if "scale" in ending.stages:
        return not always and readers.xla_absorbs(graph, var)
    # The depthwise kernels also give the bias's gradient for free. Only a layer or batch norm
    # misses it, since XLA then fuses that norm's backward pass worse.
    return (readers.is_summed if is_depthwise(eqn) else readers.xla_absorbs)(graph, var)


def _takes_expression(eqn: Equation, options: Options) -> bool:
    (lhs, rhs), params = (atom.aval for atom in eqn.invars), eqn.params
    if (
        options.is_named
        or not compiles_expressions(options)
        or canonical.refusal(lhs, rhs, params, eqn.outvars[0].aval)
    ):
        return False
    form = canonical.form_of(lhs.shape, rhs, params)
    # These compute results that are dropped, and whose derivative need not be finite.
    drops = max(params["lhs_dilation"]) > 1 and (form.rewrite or max(params["window_strides"]) > 1)
    return not drops and (form.takes_expression or options.implementation == "native")


def epilogue(graph: Graph, conv: Conv) -> Conv:
    """The longest that gains. "native" even takes a scale that may not."""
    if conv.result.eqns:
        return conv
    params = conv.upsampled.rewritten(conv.params) if conv.upsampled else conv.params
    eqn, options = conv.eqn.replace(params=params), conv.scope.options
    always, takes_expression = options.implementation == "native", _takes_expression(eqn, options)
    bare = Chain.start(graph, eqn.outvars[0])
    endings = _endings(Ending(bare), eqn, takes_expression)
    if scaled := scaling.behind(bare, eqn):
        endings += _endings(Ending(*scaled), eqn, takes_expression)
    for ending in reversed([one for one in endings if not conv.prior or one.allows_a_prior(eqn)]):
        chain = ending.chain if ending.chain.dtype == bare.dtype else ending.chain.in_16_bits(True)
        ending = ending._replace(chain=chain)
        is_exact = chain.dtype == bare.dtype and not chain.skips_a_rounding
        if is_exact and not _is_better_left(ending, eqn, always):
            return dataclasses.replace(conv, ending=ending)
    raise AssertionError("the bare convolution always qualifies")
