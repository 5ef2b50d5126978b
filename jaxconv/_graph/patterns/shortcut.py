"""The bias of a transposed convolution, in front of a block with a 1×1 shortcut:

    h = conv_transpose(x, kernel) + bias
    y = f(norm(h)) + conv(h, shortcut) + shortcut_bias

cuDNN cannot add that bias, so it would take a pass over h. Instead the shortcut reads the bare
result, and adds `bias @ shortcut` to its own. That leaves the add to the norm, which fuses it.
"""

import jax
import jax.numpy as jnp

from jaxconv._arrays import accumulator
from jaxconv._core.notes import expected_platform
from jaxconv._graph.match import readers
from jaxconv._graph.match.graph import Graph
from jaxconv._graph.match.jaxprs import Equation, as_function
from jaxconv._graph.match.trails import Trail
from jaxconv._graph.patterns import conv, norm
from jaxconv._graph.patterns.fusion import Fusion
from jaxconv._graph.scopes import Scope
from jaxconv._sharding.types import spec_of, splits_only


def _channels(eqn: Equation) -> int:
    return eqn.params["dimension_numbers"].out_spec[1]


def _shortcut_of(graph: Graph, h: Trail, channels: int) -> Equation | None:
    """If a norm is h's only other reader."""
    found = readers.past_casts(graph, h.var)
    if len(found) != 2 or not all(found) or not any(map(norm.is_call, found)):
        return None
    for eqn in graph.users(h.var):
        if eqn and eqn.primitive is jax.lax.conv_general_dilated_p and eqn.invars[0] is h.var:
            is_alike = eqn.params["dimension_numbers"].lhs_spec[1] == channels
            return (
                eqn
                if is_alike and splits_only(eqn.invars[1].aval) and conv.is_pointwise(eqn)
                else None
            )
    return None


def fuse(graph: Graph, eqn: Equation, scope: Scope) -> Fusion | None:
    """`eqn` is the convolution whose bias may move."""
    (bare,), options = eqn.outvars, scope.of(eqn).options
    pays = options.implementation == "auto" and expected_platform() == "cuda"
    is_whole = not spec_of(bare.aval)[_channels(eqn)]
    if not (pays or options.implementation == "native") or not is_whole:
        return None
    h, bias = Trail.start(graph, bare).past("add", True, [_channels(eqn)]) or (None, None)
    if (
        not h
        or not bias
        or len(h.eqns) > 1
        or not (shortcut := _shortcut_of(graph, h, _channels(eqn)))
    ):
        return None
    if conv.refusal(eqn) or not conv.is_transposed(graph, eqn, options):
        return None
    y, own = Trail.start(graph, shortcut.outvars[0]), []
    if (found := y.past("add", True, [_channels(shortcut)])) and len(found[0].eqns) == 1:
        y, own = found[0], [found[1].atom]
    outputs, inputs, *taps = shortcut.params["dimension_numbers"].rhs_spec

    def moved(x: jax.Array, w: jax.Array, bias: jax.Array, *own: jax.Array) -> list[jax.Array]:
        result = as_function(shortcut)(x, w)
        wide = accumulator(result.dtype)
        matrix = w.transpose(inputs, outputs, *taps).squeeze(range(2, w.ndim)).astype(wide)
        total = (bias.reshape(-1, 1).astype(wide) * matrix).sum(0)
        total = sum((array.reshape(-1).astype(wide) for array in own), total)
        others = [axis for axis in range(result.ndim) if axis != _channels(shortcut)]
        return [result + jnp.expand_dims(total.astype(result.dtype), others)]

    atoms = [bare, shortcut.invars[1], bias.atom, *own]
    return Fusion(shortcut, [shortcut, *y.eqns], atoms, [y.var], moved)
