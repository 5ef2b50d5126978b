"""An array that a call reads, and others read later, as a residual block's input is:

    y = x + f(conv(x, kernel))  # backward: dx = conv_backward(...) + dy

The call *forks*: the later readers take its `skip`, which is x again. Their gradient thus reaches
the call's backward pass, which adds it to dx before storing that.
"""

import dataclasses

from jax.extend.core import Var

from jaxconv._graph.match import readers
from jaxconv._graph.match.chains import Chain
from jaxconv._graph.match.graph import Graph
from jaxconv._graph.nodes.conv import Conv, refusal
from jaxconv._graph.nodes.neighbours import PriorNorm
from jaxconv._graph.nodes.norm import Norm


def _shared_input(graph: Graph, node: Conv | Norm, source: Chain) -> Chain | None:
    """If it has readers behind the call, and XLA would add their gradients in a pass."""
    chain = dataclasses.replace(source, may_cast=False).past_idle(onward=False)
    if not isinstance(chain.var, Var) or node.scope.is_differentiated:
        return None
    last = max(map(graph.position.__getitem__, (node.eqn, *node.result.eqns)))
    later = [user for user in graph.users(chain.var) if user and graph.position[user] > last]
    return chain if later and all(readers.stores_gradient(graph, user) for user in later) else None


def _forks_for(graph: Graph, conv: Conv, prior: PriorNorm) -> bool:
    """Where XLA finishes the norm's dx, it also adds in that pass."""
    is_ours = not prior.in_training or prior.norm.problem.spans_a_position
    shared = is_ours and _shared_input(graph, conv, prior.norm.source)
    return bool(shared and shared.var is prior.norm.source.var)


def fork_conv(graph: Graph, conv: Conv) -> Conv:
    """The op must get lax's input as it is, but for its layout and padding."""
    eqn, params = conv.eqn, conv.params
    dtypes = {atom.aval.dtype for atom in (eqn.invars[0], *eqn.outvars)}
    steps = (*params["window_strides"], *params["lhs_dilation"], params["batch_group_count"])
    if isinstance(conv.prior, PriorNorm):
        return dataclasses.replace(conv, forks=_forks_for(graph, conv, conv.prior))
    if (
        refusal(eqn)
        or conv.upsampled
        or conv.repeated
        or conv.gate
        or "scale" in conv.ending.stages
    ):
        return conv
    shared = (
        dtypes == {conv.source.dtype}
        and set(steps) == {1}
        and _shared_input(graph, conv, conv.source)
    )
    return dataclasses.replace(conv, source=shared, forks=True) if shared else conv


def fork_norm(graph: Graph, norm: Norm) -> Norm:
    """The kernels read `dskip` where they would read a residual."""
    if norm.has_residual or norm.is_prior:
        return norm
    is_alike = norm.result.dtype == norm.source.dtype
    if not (shared := is_alike and _shared_input(graph, norm, norm.source)):
        return norm
    return dataclasses.replace(norm, before=norm.before._replace(chain=shared), forks=True)
