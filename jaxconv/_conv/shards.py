"""A bare convolution on the shards of a sample, with what they exchange."""

import dataclasses

from jax import lax

from jaxconv._arrays import Arrays, Results, Shape
from jaxconv._conv.problem import ConvProblem
from jaxconv._conv.windows import Windows, evened
from jaxconv._core.lowering import Core
from jaxconv._core.shards import Total, on_each_shard, resized
from jaxconv._sharding.split import GROUPS, INPUTS, OUTPUTS


def windows_for(problem: ConvProblem, name: str) -> Windows:
    """Where `x` or `dy` is read with its halos."""
    assert problem.split
    return Windows.of(problem.geometry.axes, problem.split, (name == "x") != problem.transposed)


def exchanging(core: Core, problem: ConvProblem, arrays: Arrays, results: Results) -> Arrays:
    """`core` on one shard, inside `shard_map`. The kernel's gradient is yet to be summed."""
    assert problem.split
    # A dense convolution's data is summed over the channels of the other side.
    sums = {"y": problem.split.of(INPUTS), "dx": problem.split.of(OUTPUTS)}
    name = "dy" if "dy" in arrays and dict(results).keys() != {"dw"} else "x"
    windows = windows_for(problem, name)
    data = windows.read(arrays[name], problem.roles(name, arrays[name]))
    outputs = core(problem.on_shard(windows.axes), {**arrays, name: data}, results)
    return {n: lax.psum(a, sums[n]) if sums.get(n) else a for n, a in outputs.items()}


def _evened(problem: ConvProblem, batch: Shape) -> ConvProblem:
    """With longer axes of positions. A batch or channels that do not divide are left whole."""
    split, g = problem.split, problem.geometry
    assert split
    sizes = *enumerate(batch, -len(batch)), *zip(problem.channel_roles, g[1:3], strict=True)
    whole = {role for role, size in (*sizes, (GROUPS, g.groups)) if split.uneven(role, size)}
    roles = tuple((role, names) for role, names in split.roles if role not in whole)
    return dataclasses.replace(
        problem, geometry=g._replace(axes=evened(g.axes, split)), split=split._replace(roles=roles)
    )


def on_padded_shards(core: Core, problem: ConvProblem, arrays: Arrays, results: Results) -> Arrays:
    """`core`, for a split that the kernels refuse.

    XLA must not split the positions itself: on a mesh with a second axis, its gradients are wrong.
    """
    split = problem.split
    if not (split and split.can_be_padded):
        return core(problem, arrays, results)
    even = _evened(problem, problem.batch_shape(*next(iter(arrays.items()))))

    def on_shard(local: Arrays, total: Total) -> Arrays:
        each = (exchanging(core, even, local, (result,)) for result in results)
        return total({name: a for one in each for name, a in one.items()}, split.positions)

    outputs = on_each_shard(on_shard, even, resized(arrays, problem, even), results)
    return resized(outputs, even, problem)
