"""A norm whose positions are split over devices, as a batch norm's are with its batch or an
`axis_name`.

A kernel sums over the shard, and the shards combine their sums. What is left is elementwise, and
stays with XLA, which can do it inside the copy that the next convolution makes for its halos.
"""

import dataclasses
import functools
import math
from typing import Any

import jax.numpy as jnp
from jax import lax

from jaxconv._arrays import Arrays, Results, accumulator
from jaxconv._core.lowering import Core, Lowering
from jaxconv._core.shards import Total
from jaxconv._norm import by_channel, plain
from jaxconv._norm.problem import NormProblem
from jaxconv._sharding.split import MeshAxes
from jaxconv._stages import prologue

_SUMS: Results = (("dbias", ()), ("dscale", ()))  # for each sample


def forward(
    local: NormProblem, arrays: Arrays, results: Results, over: MeshAxes, call: Core
) -> Arrays:
    inputs = {name: arrays[name] for name in prologue.INPUTS if name in arrays}
    dtypes = tuple((name, array.dtype) for name, array in inputs.items())
    bare = dataclasses.replace(local, dtype=inputs["x"].dtype, inputs=dtypes, activation=None)
    own = call(bare, inputs, (("moments", ()), ("statistics", ())))
    mean, variance, rest = jnp.unstack(by_channel.exchanged(by_channel.of_call(own), over), axis=-1)
    statistics = jnp.stack([mean, plain.inverse_deviation(local, variance), rest], -1)
    outputs = {
        "y": plain.applied(local, arrays, statistics),
        "statistics": statistics,
        "moments": jnp.stack([mean, variance], -1),
    }
    return {name: outputs[name] for name, _ in results}


def backward(
    local: NormProblem,
    arrays: Arrays,
    results: Results,
    over: MeshAxes,
    call: Core,
    total: Total | None,
) -> Arrays:
    """Without `total`, the parameters' gradients are each device's own."""
    is_one = bool(total) and math.prod(local.batch_shape("x", arrays["x"])) == 1
    total = total or (lambda gradients, _: gradients)
    if not dict(results).keys() & set(prologue.TANGENTS):
        return total(call(local, arrays, results), over)
    wide = accumulator(local.dtype)
    affine = {name: arrays[name].astype(wide) for name in ("scale", "bias") if name in arrays}
    dtypes = dict(local.inputs) | {"scale": wide, "bias": wide}
    operands = {name: array for name, array in arrays.items() if name != "dskip"} | affine
    sums = call(dataclasses.replace(local, inputs=tuple(dtypes.items())), operands, _SUMS)
    # One sample's sums are the parameters' gradients too. Of several, those of groups are fewer.
    batch = local.batch_shape("x", arrays["x"])
    if is_one:
        sums = lax.psum(sums, over)
    terms = jnp.stack([sums[name] * affine.get("scale", 1) for name, _ in _SUMS], -1)
    means = terms.reshape(*batch, local.groups, -1, 2).mean(-2) / math.prod(local.spatial)
    means = means / lax.axis_size(over) if is_one else lax.pmean(means, over)

    rest = tuple(result for result in results if result[0] not in sums)
    outputs = dict(plain.backward(local, operands | {"gradient_means": means}, rest))
    if "dskip" in arrays:
        outputs["dx"] += arrays["dskip"]
    summed = {name: sums[name].sum(axes, keepdims=True) for name, axes in results if name in sums}
    summed = dict(total(summed, () if is_one else over))
    return {**total(outputs, over), **{n: a.astype(local.item_dtype(n)) for n, a in summed.items()}}


@dataclasses.dataclass(frozen=True)
class ExchangingLowering(Lowering):
    """For an `axis_name`, whose `shard_map` is being lowered too."""

    def compute(self, devices: int, problem: Any, arrays: Arrays, results: Results) -> Arrays:
        is_backward = "dy" in arrays
        if problem.axis_name is None or not (is_backward or problem.has_forward_kernel):
            return super().compute(devices, problem, arrays, results)
        local, call = (
            dataclasses.replace(problem, axis_name=None),
            functools.partial(self.compute, devices),
        )
        if is_backward:
            return backward(local, arrays, results, problem.axis_name, call, None)
        return forward(local, arrays, results, problem.axis_name, call)
