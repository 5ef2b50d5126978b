"""A call that *forks* also returns x, as `skip`, for the later readers of x."""

from typing import Any

import jax
from jax.extend.core import Primitive
from jax.interpreters import ad, batching, mlir, partial_eval

from jaxconv._graph.nodes.fusion import Fusion

# Of x and `skip`: x with the derivative of `skip`, so that a backward pass saves x only once. A
# `custom_jvp` would seem to depend on the call's kernel, and so make x's later readers nonlinear.
_reroute_p = Primitive("jaxconv_reroute")
_reroute_p.def_impl(lambda x, skip: x)
_reroute_p.def_abstract_eval(lambda x, skip: x)
mlir.register_lowering(_reroute_p, lambda ctx, x, skip: [x])
ad.primitive_transposes[_reroute_p] = lambda cotangent, x, skip: [cotangent, None]


def _jvp(primals: Any, tangents: Any) -> Any:
    return primals[0], tangents[0 if isinstance(tangents[0], ad.Zero) else 1]


def _batch(arrays: Any, axes: Any) -> Any:
    return _reroute_p.bind(*arrays) if axes[0] == axes[1] else arrays[0], axes[0]


def _partial_eval(trace: Any, x: Any, skip: Any) -> Any:
    return x if x.is_known() else trace.default_process_primitive(_reroute_p, [x, skip], {})


ad.primitive_jvps[_reroute_p] = _jvp
batching.primitive_batchers[_reroute_p] = _batch
partial_eval.custom_partial_eval_rules[_reroute_p] = _partial_eval


def forking(fusion: Fusion) -> Fusion:
    """Its first input is x, and its function gives `skip` behind its outputs."""

    def function(x: jax.Array, *arrays: jax.Array) -> list[jax.Array]:
        *outputs, skip = fusion.function(x, *arrays)
        is_alike = skip is not x and jax.typeof(skip) == jax.typeof(x)
        return [*outputs, _reroute_p.bind(x, skip) if is_alike else x]

    return fusion._replace(outputs=[*fusion.outputs, fusion.inputs[0]], function=function)
