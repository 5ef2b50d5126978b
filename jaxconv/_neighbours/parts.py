"""The same convolution as the ops that it is made of.

That gives all derivatives but the first in reverse, and runs where no kernel takes the whole.
"""

import dataclasses
import functools
from collections.abc import Collection

import jax
import jax.numpy as jnp

from jaxconv._arrays import Arrays, Results, accumulator, own_batch
from jaxconv._conv.rules import CONVOLUTION
from jaxconv._core import derivatives
from jaxconv._core.op import pick
from jaxconv._neighbours.problem import KERNEL_SCALE, FusedProblem, is_prior, of_prior
from jaxconv._norm import plain
from jaxconv._norm.problem import CHANNEL_MOMENTS, NormProblem
from jaxconv._norm.rules import NORM
from jaxconv._stages import prologue


def _as_a_norms(problem: FusedProblem, norm: NormProblem, data: jax.Array) -> jax.Array:
    """A batch norm has the innermost batch axis among its positions."""
    axis = len(problem.batch_shape("x", data)) - 1
    return jnp.expand_dims(data, axis) if norm.kind == "batch norm" else data


def prior_result(problem: FusedProblem, arrays: Arrays) -> jax.Array:
    """It does without the cached moments, so that it has all derivatives."""
    prior, x, inputs = problem.prior, arrays["x"], dict(of_prior(arrays))
    assert prior
    spatial = range(-1 - len(problem.geometry.axes), -1)
    if prior.by_position:
        inputs = {name: jnp.expand_dims(array, spatial) for name, array in inputs.items()}
    if prior.norm:
        inputs.pop(CHANNEL_MOMENTS, None)
        norm, inputs = prior.norm.on({"x": _as_a_norms(problem, prior.norm, x), **inputs})
        return derivatives.apply(NORM, norm, inputs)["y"].reshape(x.shape)
    wide = accumulator(x.dtype)
    operands = {name: jnp.expand_dims(a, spatial).astype(wide) for name, a in inputs.items()}
    return prologue.core_input(prior.activation, operands | {"x": x.astype(wide)}).astype(x.dtype)


def _of_prior(problem: FusedProblem, arrays: Arrays, some: Arrays) -> jax.Array:
    return prior_result(problem, {**arrays, **some})


def _moving(problem: FusedProblem, gradients: Collection[str]) -> list[str]:
    """The prior's inputs that these are the gradients or the tangents of."""
    return [problem.primal(n) for n in gradients if n == "dx" or (is_prior(n) and n[0] == "d")]


def behind_prior(problem: FusedProblem, arrays: Arrays) -> Arrays:
    """The convolution's own arrays, among which may be tangents."""
    own = {name: array for name, array in arrays.items() if not is_prior(name)}
    if not problem.prior or "x" not in arrays:
        return own
    tangents = {name: arrays["d" + name] for name in _moving(problem, arrays)}
    if not tangents:
        return own | {"x": prior_result(problem, arrays)}
    primals = {name: jnp.broadcast_to(arrays[name], t.shape) for name, t in tangents.items()}
    h, dh = jax.jvp(functools.partial(_of_prior, problem, arrays), (primals,), (tangents,))
    return own | {"x": h, "dx": dh}


def _moments(problem: FusedProblem, y: jax.Array) -> jax.Array:
    batch, (*spatial, channels) = problem.batch_shape("y", y), problem.item_shape("y")
    spans_batch = problem.moments == "batch"
    norm = NormProblem(
        *(y.dtype, (("x", y.dtype),), None, problem.options),
        kind="batch norm" if spans_batch else "group norm",
        spatial=(*batch[-1:] * spans_batch, *spatial),
        channels=channels,
        groups=channels,
        channels_last=True,
        epsilon=0.0,
    )
    return plain.channel_moments(norm, _as_a_norms(problem, norm, y))


def _standardised(problem: FusedProblem, arrays: Arrays) -> jax.Array:
    assert problem.kernel_norm
    w = problem.rearranged(arrays["w"], problem.kernel_layout, "kio")
    rank, inputs = len(problem.item_shape("w")), dict[str, jax.Array]()
    if KERNEL_SCALE in arrays:
        inputs["scale"] = arrays[KERNEL_SCALE]
        batch = jnp.broadcast_shapes(w.shape[:-rank], inputs["scale"].shape[:-1])
        w = jnp.broadcast_to(w, batch + w.shape[-rank:])
    norm = dataclasses.replace(problem.kernel_norm, dtype=w.dtype, spatial=w.shape[-rank:-1])
    w = derivatives.apply(NORM, *norm.on({"x": w, **inputs}))["y"]
    return problem.rearranged(w, "kio", problem.kernel_layout)


def forward(problem: FusedProblem, arrays: Arrays, results: Results) -> Arrays:
    kept = [name for name, _ in results if name != "moments"]
    if problem.kernel_norm:
        w = _standardised(problem, arrays)
        arrays = {name: a for name, a in arrays.items() if name != KERNEL_SCALE} | {"w": w}
    outputs = CONVOLUTION.forward(problem.conv, behind_prior(problem, arrays), kept)
    moments = {"moments": _moments(problem, outputs["y"])} if "moments" in dict(results) else {}
    return pick(outputs, kept) | moments


def backward(problem: FusedProblem, arrays: Arrays, results: Results) -> Arrays:
    dy, dskip, wanted = arrays["dy"], arrays.get("dskip"), dict(results)
    conv, moving = problem.conv, _moving(problem, wanted)
    own = tuple((name, wanted.get(name, ())) for name in problem.conv_gradients(wanted))
    if not problem.prior or not moving:
        return CONVOLUTION.backward(conv, dy, behind_prior(problem, arrays), own, dskip)
    batch = problem.batch_shape("dy", dy)
    primals = {
        name: jnp.broadcast_to(
            arrays[name], own_batch(batch, wanted["d" + name]) + problem.item_shape(name)
        )
        for name in moving
    }
    h, pullback = jax.vjp(functools.partial(_of_prior, problem, arrays), primals)
    gradients = CONVOLUTION.backward(conv, dy, {**arrays, "x": h}, own)
    gradients |= {"d" + name: array for name, array in pullback(gradients.pop("dx"))[0].items()}
    if dskip is not None and "dx" in gradients:
        gradients["dx"] += dskip
    return gradients
