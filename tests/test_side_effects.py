"""`accelerate` works on the caller's own objects, and leaves no tracer in any of them."""

import collections
import dataclasses
import functools
import gc
import types

import flax.linen as nn
import jax
import jax.numpy as jnp
import pytest
from accelerated import DEPTHWISE, X, assert_close, conv
from flax import nnx

from jaxconv import accelerate, explain

pytestmark = pytest.mark.host

Pair = collections.namedtuple("Pair", "first second")
GLOBALS = {}


@dataclasses.dataclass(frozen=True, slots=True)
class Frozen:
    value: object


def layer(x):
    return jax.nn.relu(conv(x, DEPTHWISE))


def assert_is_the_layers(value):
    assert isinstance(value, jax.Array) and not isinstance(value, jax.core.Tracer)
    assert_close(value, layer(X))


def test_it_gets_and_returns_the_very_objects():
    model, table = nnx.Linear(1, 1, rngs=nnx.Rngs(0)), {"z": 1, "a": 2, 0: X}
    result = accelerate(lambda model, table: (model, table, {"z": 1, "a": layer(table[0])}))(
        model, table
    )
    assert result[0] is model and result[1] is table
    assert (list(table), list(result[2])) == (["z", "a", 0], ["z", "a"])
    assert_is_the_layers(result[2]["a"])


RESULTS = {
    "frozen-dataclass": (Frozen, lambda r: r.value),
    "named-tuple": (lambda y: Pair(0, (y,)), lambda r: r.second[0]),
    "namespace": (lambda y: types.SimpleNamespace(y=y), lambda r: r.y),
    "ordered-dict": (lambda y: collections.OrderedDict(b=0, a=y), lambda r: r["a"]),
    "closure": (lambda y: lambda: y, lambda r: r()),
    "default": (lambda y: lambda y=y: y, lambda r: r()),
    "partial": (lambda y: functools.partial(jnp.abs, y), lambda r: r()),
    "pullback": (lambda y: jax.vjp(lambda z: z * y, X)[1], lambda r: r(jnp.ones_like(X))[0]),
}


@pytest.mark.parametrize("name", RESULTS)
def test_any_result(name):
    wrap, unwrap = RESULTS[name]
    function = accelerate(lambda x: wrap(layer(x)))
    assert_is_the_layers(unwrap(function(X)))
    assert_is_the_layers(jax.jit(lambda x: unwrap(function(x)))(X))
    assert [record.op for record in explain(function)(X)] == ["convolution"]


STORES = {
    "list": (list, list.append, lambda s: s[0]),
    "dict": (dict, lambda s, y: s.update(y=y), lambda s: s["y"]),
    "deque": (collections.deque, collections.deque.append, lambda s: s[0]),
    "attribute": (types.SimpleNamespace, lambda s, y: setattr(s, "y", (y,)), lambda s: s.y[0]),
    "global": (dict, lambda s, y: GLOBALS.update(y=y), lambda s: GLOBALS.pop("y")),
}


@pytest.mark.parametrize("is_returned", [False, True])
@pytest.mark.parametrize("is_argument", [False, True])
@pytest.mark.parametrize("name", STORES)
def test_what_is_stored_is_a_value(name, is_argument, is_returned):
    make, write, read = STORES[name]
    store = make()

    def function(x, store=store):
        write(store, y := layer(x))
        return y if is_returned else None

    accelerate(function)(X, *[store] * is_argument)
    assert_is_the_layers(read(store))


def test_a_stored_value_has_its_gradient():
    def loss(wrap, x):
        taps = []

        def tapped(x):
            taps.append(conv(x, DEPTHWISE))
            return jax.nn.relu(taps[0])

        return wrap(tapped)(x).sum() + (taps[0] ** 2).sum()

    ours, stock = (jax.grad(functools.partial(loss, w))(X) for w in (accelerate, lambda f: f))
    assert_close(ours, stock)


def test_the_function_runs_once_and_its_effects_keep_their_order():
    calls, ref = [], jax.new_ref(jnp.zeros(()))

    @accelerate
    def function(x):
        calls.append("traced")
        for step in (1, 2):
            jax.debug.callback(lambda _, step=step: calls.append(step), layer(x), ordered=True)
            ref[...] = 10 * ref[...] + step

    function(X)
    jax.effects_barrier()
    assert (calls, ref[...]) == (["traced", 1, 2], 12)


def test_what_happened_before_an_error_holds():
    log = []

    def function(x):
        log.append(layer(x))
        raise KeyError("mine")

    with pytest.raises(KeyError, match="mine"):
        accelerate(function)(X)
    assert_is_the_layers(log[0])


def test_a_tracer_that_cannot_be_replaced_is_an_error():
    with pytest.raises(TypeError, match=r"keeps a tracer in a \w+.*jaxconv.accelerate"):
        accelerate(lambda x: slice(layer(x)))(X)


def test_looking_at_a_value_is_an_error_that_says_where_accelerate_goes():
    with pytest.raises(jax.errors.ConcretizationTypeError, match=r"accelerate traces.*Put it"):
        accelerate(lambda x: float(layer(x).sum()))(X)


def test_no_tracer_outlives_a_call():
    count = lambda: (gc.collect(), sum(isinstance(o, jax.core.Tracer) for o in gc.get_objects()))[1]
    function = accelerate(lambda x, log: log.append(layer(x)))
    function(X, log := [])
    before = count()
    with jax.checking_leaks():
        function(X, log)
    assert count() <= before and len(log) == 2


def test_linen_parameters_made_inside():
    def block(wrap):
        class Block(nn.Module):
            __call__ = nn.compact(wrap(lambda self, x: nn.GroupNorm(2)(nn.Conv(4, (1, 1))(x))))

        return Block()

    ours, stock = (block(wrap).init(jax.random.key(0), X) for wrap in (accelerate, lambda f: f))
    assert_close(ours, stock, 1e-6)


@pytest.mark.parametrize("place", ["closure", "global", "made-inside"])
def test_nnx_state_that_is_no_argument(place):
    def mean_after(wrap):
        make = lambda: nnx.BatchNorm(8, rngs=nnx.Rngs(0))
        GLOBALS["norm"] = None if place == "made-inside" else make()
        if place == "closure":
            norm = GLOBALS["norm"]
            wrap(lambda x: norm(layer(x)))(X)
        elif place == "global":
            wrap(lambda x: GLOBALS["norm"](layer(x)))(X)
        else:
            GLOBALS["norm"] = wrap(lambda x: (norm := make(), norm(layer(x)))[0])(X)
        GLOBALS["norm"](X)  # It is still free to change.
        return GLOBALS.pop("norm").mean[...]

    assert_close(mean_after(accelerate), mean_after(lambda f: f))
