"""A case between two drawn activations, which `accelerate` turns into stage programs."""

import dataclasses
import functools

import jax
import jax.numpy as jnp
import numpy as np

import jaxconv
from helpers.cases import Case, Conv, Norm
from helpers.neighbours import always
from helpers.oracle import wide
from helpers.support import normal

# Of z and a coefficient. None has a kink, or magnifies a rounding much.
STEPS = {
    "snake": lambda z, a: z + jnp.sin(a * z) ** 2 / 2,
    "gate": lambda z, a: z * jax.nn.sigmoid(z + a),
    "bell": lambda z, a: z + a * jnp.exp(-z * z) / 2,
    "softplus": lambda z, a: jax.nn.softplus(z - a),
    "erf": lambda z, a: z / 2 + jax.lax.erf(a * z),
    "root": lambda z, a: z + z * jax.lax.rsqrt(a * a + z * z + 1),
    "branch": lambda z, a: jnp.where(z > 0, z, a * jnp.tanh(z / a)),
    "logarithm": lambda z, a: jnp.arctan(z) + a * jnp.log1p(z * z),
}


def _apply(steps, z, a):
    return functools.reduce(lambda z, step: STEPS[step](z, a), steps, z)


@functools.partial(jax.jit, static_argnums=0)
def _value_and_slopes(steps, z, a):
    y, pullback = jax.vjp(functools.partial(_apply, steps), z, jnp.broadcast_to(a, z.shape))
    return y, *pullback(jnp.ones_like(y))


def _exact(steps, z, a):
    """The result, and the function from its gradient to those of z and a."""
    with jax.enable_x64(), jax.default_device(jax.devices("cpu")[0]):
        y, of_z, of_a = map(np.asarray, _value_and_slopes(steps, wide(z), wide(a)))
    return y, lambda dy: (dy * of_z, (dy * of_a).sum(tuple(range(y.ndim - 1))))


@dataclasses.dataclass(frozen=True)
class Programmed(Case):
    """Each activation is a row of `STEPS`, with a trained coefficient for each channel."""

    case: Conv | Norm
    before: tuple = ()
    after: tuple = ()

    def __getattr__(self, name):
        return getattr(self.case, name)

    @property
    def rounding(self):
        """Each activation's input is rounded, and so is its gradient."""
        return 4 * max(self.case.rounding or 0, float(jnp.finfo(self.dtype).eps))

    @property
    def lax_is_right(self):
        return self.case.lax_is_right

    def inputs(self):
        inputs, outputs = self.case.inputs(), getattr(self.case, "w", self.x)[-1]
        row = lambda seed, size: (1 + np.tanh(normal(seed, size)) / 2).astype(self.dtype)
        inputs |= {"a": row(11, self.x[-1])} if self.before else {}
        return inputs | ({"b": row(12, outputs)} if self.after else {})

    def _around(self, op, x, a=None, b=None, **others):
        return _apply(self.after, op(_apply(self.before, x, a), **others), b)

    def plain(self, **inputs):
        return self._around(self.case.plain, **inputs)

    def ours(self, **inputs):
        op = self.case.plain if isinstance(self.case, Conv) else self.case.ours
        with always():
            return jaxconv.accelerate(lambda: self._around(op, **inputs))()

    def fused(self):
        with jaxconv.options(implementation="native"):
            records = jaxconv.explain(self.ours)(**jax.tree.map(jnp.asarray, self.inputs()))
        return {name for record in records for name in record.fused if "expression" in name}

    def exact(self, x, a=0, b=0, **others):
        h, of_before = _exact(self.before, x, a)
        z, of_case = self.case.exact(x=h, **others)
        y, of_after = _exact(self.after, z, b)

        def pullback(dy):
            dz, db = of_after(wide(dy))
            gradients = of_case(dz)
            dx, da = of_before(gradients["x"])
            return gradients | {"x": dx, "a": da, "b": db}

        return y, pullback
