"""Runs a function on arrays that are split over simulated devices, and reads what they exchange."""

import collections
import contextlib
import math
import re
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax.sharding import AxisType, NamedSharding

import jaxconv
from helpers.accelerated import assert_close
from helpers.support import normal

KINDS = {"auto": AxisType.Auto, "explicit": AxisType.Explicit}
_COLLECTIVE = r"= (.*?) (all-gather|all-reduce|all-to-all|collective-permute|reduce-scatter)\("


def make_mesh(kind, **sizes):
    devices = np.array(jax.devices("cpu")[: math.prod(sizes.values())])
    kinds = [KINDS[kind]] * len(sizes) if isinstance(kind, str) else map(KINDS.get, kind)
    return jax.sharding.Mesh(devices.reshape(*sizes.values()), tuple(sizes), tuple(kinds))


class Outcome(NamedTuple):
    results: object
    exchanged: dict  # bytes for each device, by kind of collective
    temporary: int  # bytes for each device
    calls: int  # of jaxconv's
    text: str

    @property
    def gathers(self):
        return bool({"all-gather", "all-to-all"} & self.exchanged.keys())


def with_gradients(function):
    def run(*args):
        y, pullback = jax.vjp(function, *args)
        return y, pullback(jnp.cos(y))

    return run


def shown(function, mesh, specs):
    """With the constraints that let `accelerate` see where an auto mesh has the arguments."""

    def constrained(*args):
        auto = lambda entry: (
            entry if jax.tree.leaves(entry)[:1] in [[n] for n in mesh.auto_axes] else None
        )
        placed = [NamedSharding(mesh, jax.P(*map(auto, spec))) for spec in specs]
        return function(*map(jax.lax.with_sharding_constraint, args, placed))

    return constrained if mesh.auto_axes else function


@contextlib.contextmanager
def on_mesh(function, args, mesh, specs, implementation="native"):
    """Yields the accelerated function, and its arguments. `"xla"` gives stock JAX's."""
    with jax.set_mesh(mesh), jaxconv.options(implementation=implementation):
        placed = [jax.device_put(a, spec) for a, spec in zip(args, specs, strict=True)]
        yield jaxconv.accelerate(shown(function, mesh, specs)), placed


def run_split(function, args, mesh, specs, implementation="native", transform=with_gradients):
    with on_mesh(function, args, mesh, specs, implementation) as (ours, placed):
        return outcome_of(transform(ours), *placed)


def outcome_of(function, *args):
    compiled = jax.jit(function).lower(*args).compile()
    results = jax.device_get(compiled(*args))
    text, exchanged = compiled.as_text(), collections.Counter()
    for types, kind in re.findall(_COLLECTIVE, text):
        for bits, shape in re.findall(r"[a-z]+(\d+)\[([\d,]*)\]", types):
            exchanged[kind] += int(bits) // 8 * math.prod(map(int, filter(None, shape.split(","))))
    temporary = compiled.memory_analysis().temp_size_in_bytes
    return Outcome(results, dict(exchanged), temporary, text.count('target="jaxconv_'), text)


def run_whole(function, args, transform=with_gradients):
    with jax.default_device(jax.devices("cpu")[0]), jaxconv.options(implementation="xla"):
        return jax.device_get(jax.jit(transform(function))(*args))


def arrays(*shapes):
    return [normal(seed, shape, scale=1 if seed == 0 else 0.3) for seed, shape in enumerate(shapes)]


def check(function, args, mesh, specs, implementation="native", transform=with_gradients):
    ours = run_split(function, args, mesh, specs, implementation, transform)
    assert_close(ours.results, run_whole(function, args, transform), 1e-4)
    return ours


def explained(function, args, mesh, specs, implementation="native"):
    with on_mesh(function, args, mesh, specs, implementation) as (ours, placed):
        return jaxconv.explain(with_gradients(ours), "cpu")(*placed)
