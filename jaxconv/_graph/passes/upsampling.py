"""Nearest-neighbour upsampling by whole factors before a convolution:

    y = conv(jax.image.resize(x, (n, 2 * h, 2 * w, c), "nearest"), kernel)

becomes a transposed convolution of x itself. Taps that would read copies of one element are summed,
so 3×3 taps for each output become 2×2, and the upsampled tensor never exists. They are summed
before any cast to 16 bits. The sums of a kernel that is stored in 16 bits would need more. There,
and beside a stride or another padding, the convolution keeps its taps and gathers the repeats.

So it does under differentiation. Each phase's summed taps round differently, and a gradient that
alternates would add up that pattern. `_conv/repeats.py` spares those passes the copies instead.
And so it does in TF32, whose bound for each product leaves no room to even out the phases.

Where neither is done, the gathers of `jax.image.resize` become a broadcast. XLA sums that one's
gradient without a scatter, and can split it over devices.
"""

import dataclasses
import math

import jax
import jax.numpy as jnp

from jaxconv._arrays import KERNEL_DTYPES, Shape
from jaxconv._conv import canonical
from jaxconv._conv.geometry import modes_of
from jaxconv._graph import costs
from jaxconv._graph.match.chains import Chain
from jaxconv._graph.match.graph import Graph
from jaxconv._graph.match.jaxprs import Equation
from jaxconv._graph.match.repeats import repeats_by, repeats_in
from jaxconv._graph.nodes.conv import Conv
from jaxconv._graph.nodes.conv_stages import Upsampling
from jaxconv._graph.nodes.fusion import Fusion
from jaxconv._graph.scopes import Scope
from jaxconv._sharding.types import spec_of

_MOST_REPEATS = 1024  # that a custom call takes along an axis


def _pays(found: Upsampling, conv: Conv) -> bool:
    """The one way moves the large input, and the other the summed kernel."""
    (large, kernel), params = (atom.aval for atom in conv.eqn.invars), conv.params
    small, summed, rewritten = found.folded_types(large.shape, kernel, params)
    folded = costs.of_conv(small, summed, rewritten) + costs.of_moving(kernel, summed)
    return folded < costs.of_conv(large.shape, kernel, params) + costs.of_moving(
        found.source.var.aval, large
    )


def _rounds_to_tf32(conv: Conv) -> bool:
    problem = canonical.described(*conv.operand_types)
    return problem.dtype == jnp.float32 and problem.tf32 and not problem.geometry.is_depthwise


def _is_split(chain: Chain, factors: Shape) -> bool:
    return any(f > 1 and s for f, s in zip(factors, spec_of(chain.var.aval), strict=True))


def _found(conv: Conv) -> Upsampling | None:
    chain, params = conv.source.past_casts(conv.dtype), conv.params
    source, shape, factors = repeats_in(chain)
    along = dict(zip(chain.view.axes, factors, strict=True))
    spatial = tuple(along.get(axis, 1) for axis in params["dimension_numbers"].lhs_spec[2:])
    if not 1 < math.prod(spatial) == math.prod(factors) or _is_split(chain, factors):
        return None
    return Upsampling(source, shape, spatial) if max(spatial) <= _MOST_REPEATS else None


def fold(graph: Graph, conv: Conv) -> Conv:
    params, options = conv.params, conv.scope.options
    steps = (*params["window_strides"], *params["lhs_dilation"], *params["rhs_dilation"])
    unrounded = conv.kernel.in_full_precision() if max(steps) == 1 else None
    is_plain = params["batch_group_count"] == 1 and not any(modes_of(params))
    if not unrounded or not is_plain or conv.scope.is_differentiated:
        return conv
    found = _found(conv)
    if (
        found
        and not _rounds_to_tf32(conv)
        and (options.implementation == "native" or _pays(found, conv))
    ):
        return dataclasses.replace(conv, source=found.source, kernel=unrounded, upsampled=found)
    return conv


def gather(graph: Graph, conv: Conv) -> Conv:
    found = None if conv.upsampled else _found(conv)
    if not found or not conv.may_gather():
        return conv
    gathered = dataclasses.replace(conv, source=found.source, repeated=found)
    if conv.scope.options.implementation == "native":
        return gathered
    whole = canonical.described(*conv.operand_types)
    pairs = zip(whole.geometry.axes, found.factors, strict=True)
    geometry = whole.geometry._replace(axes=tuple(a._replace(repeats=f) for a, f in pairs))
    lost = sum(costs.of_gathering(dataclasses.replace(whole, geometry=geometry), conv.batch))
    copy = costs.of_moving(found.source.var.aval, conv.eqn.invars[0].aval)
    return gathered if lost < copy else conv


def broadcast(graph: Graph, eqn: Equation, scope: Scope) -> Fusion | None:
    if eqn.primitive.name not in ("gather", "jit") or len(eqn.outvars) != 1 or not graph.taken:
        return None
    options, out = scope.of(eqn).options, eqn.outvars[0].aval
    if options.implementation == "xla" or not (options.may_be_split or costs.are_known()):
        return None
    if getattr(out, "dtype", None) not in KERNEL_DTYPES or out.weak_type or 0 in out.shape:
        return None
    chain = Chain.start(graph, eqn.outvars[0])
    if not (factors := repeats_by(chain, eqn)) or _is_split(chain, factors):
        return None

    def repeated(x: jax.Array) -> list[jax.Array]:
        wide = x.astype(jnp.promote_types(x.dtype, jnp.float32))  # for the gradient's sums
        for axis, factor in enumerate(factors):
            wide = jnp.repeat(wide, factor, axis) if factor > 1 else wide
        return [wide.astype(x.dtype)]

    return Fusion(eqn, [eqn], eqn.invars[:1], eqn.outvars, repeated)
