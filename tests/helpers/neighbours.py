"""Convolutions that work for their neighbours: at the custom call's level, and under accelerate."""

import contextlib
import dataclasses
from unittest import mock

import jax
import jax.numpy as jnp
import numpy as np

from helpers.cases import JAX_ACTIVATIONS, Conv
from helpers.oracle import wide
from helpers.support import normal
from jaxconv._conv.geometry import Axis, Geometry, Mode
from jaxconv._core.lowering import plan_call
from jaxconv._core.options import Options
from jaxconv._graph import neighbour_costs
from jaxconv._graph.match.formulas import Translator, expression_of
from jaxconv._neighbours.call import CallProblem
from jaxconv._neighbours.problem import Prior
from jaxconv._norm.problem import NormProblem

EPSILON = 1e-3


@contextlib.contextmanager
def always(writers=True, readers=True, in_training=True):
    """`accelerate` gives a layer's work to its neighbours, whatever that costs."""
    cheapest = lambda norm, writer, reader: (
        writer if writers else None,
        reader if readers else None,
        in_training or bool(norm.moments),
    )
    jax.clear_caches()
    with (
        mock.patch.object(neighbour_costs, "cheapest", cheapest),
        mock.patch.object(neighbour_costs, "activation_pays", lambda *_, **__: readers),
        mock.patch.object(neighbour_costs, "packing_pays", lambda _: readers),
    ):
        yield
    jax.clear_caches()


def snake(z, a):
    return z + jnp.sin(a * z) ** 2 / a


def _expression(function):
    translator, traced = Translator(2), jax.make_jaxpr(function)(1.0, 1.0)
    return expression_of(translator.formula(translator.jaxpr(traced, range(2))))


@dataclasses.dataclass(frozen=True)
class Served:
    """A call with a prologue and moments. Each of its `runs` of samples has its own of both."""

    conv: Conv
    activation: str | None = "silu"  # or "snake"
    is_affine: bool = True
    runs: int = 1
    skips: bool = False
    writes_input: bool = False
    fp8: bool = False
    norm: str | None = None  # "layer" or "rms"

    def arrays(self, mean=3):
        conv, arrays = self.conv, self.conv.inputs()
        row = lambda seed, mean: mean + normal(seed, (self.runs, conv.x[-1]), scale=0.25)
        rows = [row(4, -mean), row(5, 1), row(6, 0)] * self.is_affine
        rows += [row(7, 2)] * (self.activation == "snake")
        arrays["x"] += arrays["x"].dtype.type(mean * self.is_affine)
        arrays["dy"] = normal(8, conv.exact(**conv.inputs())[0].shape, conv.dtype)
        arrays |= {"dskip": normal(9, conv.x, conv.dtype)} if self.skips else {}
        return arrays | ({"prologue": np.stack(rows, 1)} if rows else {})

    def _by_run(self, array):
        return array.reshape(self.runs, -1, array.shape[-1])

    def activated(self, arrays):
        """The prologue's result as it is rounded, its pullback, what it scales, and the way back
        from z to x."""
        table = wide(arrays.get("prologue", np.zeros((self.runs, 0, 1))))
        rows, x = list(table.swapaxes(0, 1)[:, :, None]), self._by_run(wide(arrays["x"]))
        offset, scale, bias, *others = rows if self.is_affine else (0, 1, 0, *rows)
        function = snake if self.activation == "snake" else JAX_ACTIVATIONS[self.activation]
        with jax.enable_x64(), jax.default_device(jax.devices("cpu")[0]):
            normal, of_norm = jax.vjp(self._normal, x + offset)
            h, pullback = jax.vjp(function, normal * scale + bias, *others)
            h, normal = np.asarray(h).astype(self.conv.dtype), np.asarray(normal)
        return h.reshape(self.conv.x), pullback, normal, lambda dz: of_norm(dz * scale)[0]

    def _normal(self, x):
        x = x - x.mean(-1, keepdims=True) if self.norm == "layer" else x
        return x / jnp.sqrt(jnp.square(x).mean(-1, keepdims=True) + EPSILON) if self.norm else x

    def exact(self, arrays, ours):
        """The moments are those of our y, and the affine sums those of our dx."""
        h, pullback, centred, of_norm = self.activated(arrays)
        y, of_conv = self.conv.exact(**{n: arrays[n] for n in self.conv.inputs()} | {"x": h})
        gradients = of_conv(arrays["dy"])
        with jax.enable_x64(), jax.default_device(jax.devices("cpu")[0]):
            dz, *sums = map(np.asarray, pullback(self._by_run(gradients["x"])))
            dx = np.asarray(of_norm(dz)) if self.norm else dz
        stored = (
            dz if self.skips or self.norm or "dx" not in ours else self._by_run(wide(ours["dx"]))
        )
        sums = [(stored * centred).sum(1), stored.sum(1)] * self.is_affine + [s[:, 0] for s in sums]
        sums = [dx.sum(1)] * bool(self.norm) + sums
        results = {"y": y, "dw": gradients["w"][None]}
        results["dx"] = dx.reshape(self.conv.x) + wide(arrays.get("dskip", np.zeros(1)))
        results |= {"activated": wide(h)} if self.writes_input else {}
        return results | ({"dprologue": np.stack(sums, 1)} if sums else {})

    def assert_moments(self, ours):
        y, (mean, variance, rest) = self._by_run(wide(ours["y"])), wide(ours["moments"]).T
        np.testing.assert_allclose(variance.T, y.var(1), rtol=2e-5)
        assert (np.abs(mean + rest - y.mean(1).T) <= 2e-6 * y.std(1).T).all()

    def _norm_problem(self):
        kind, bare = (
            {"layer": "layer norm", "rms": "RMS norm"}[self.norm],
            (np.float32, (), None, None),
        )
        return NormProblem(*bare, kind, (), self.conv.x[-1], 1, True, EPSILON)

    def problem(self):
        conv, rank = self.conv, len(self.conv.x) - 2
        window = zip(conv.each(conv.stride), conv.each(conv.rhs_dilation), conv.pads, strict=True)
        modes = [Mode[name] for name in conv.modes or ["zeros"] * rank]
        axes = tuple(
            Axis(conv.x[1 + i], conv.w[i], s, d, *p, modes[i]) for i, (s, d, p) in enumerate(window)
        )
        activation = _expression(snake) if self.activation == "snake" else self.activation
        inputs = [(name, array.dtype) for name, array in conv.inputs().items()]
        return CallProblem(
            np.dtype(conv.dtype),
            (*inputs, *[("prior_input_bias", np.dtype("float32"))] * self.is_affine),
            None,
            Options("native", fp8=self.fp8, in_model=True),
            Geometry(axes, conv.x[-1], conv.w[-1], conv.groups),
            False,
            prior=Prior(activation, self.norm and self._norm_problem()),
        )

    def calls(self, platform, arrays):
        """The forward and the backward call, each with its operands."""
        problem, rank = self.problem(), len(self.conv.x) - 2
        by_run = lambda a: a.reshape(self.runs, -1, *a.shape[-1 - rank :])
        batched = {"w": arrays["w"][None, None]} | {
            name: a[:, None] if name == "prologue" else a[None, None] if a.ndim == 1 else by_run(a)
            for name, a in arrays.items()
            if name != "w"
        }
        sums = [("dprologue", (1,))] * ("prologue" in arrays)
        sums += [("activated", ())] * self.writes_input
        passes = {
            "forward": (
                ["x", "w", "bias", "residual", "prologue", "kernel_scale"],
                [("y", ()), ("moments", (1,))],
            ),
            "backward": (
                ["dy", "x", "w", "prologue", "dskip"],
                [("dx", ()), ("dw", (0, 1)), *sums],
            ),
        }
        for direction, (names, results) in passes.items():
            own = CallProblem.of(problem, direction == "backward")
            operands = {name: batched[name] for name in names if name in batched}
            yield (
                plan_call(f"jaxconv_conv_{direction}", platform, own, operands, tuple(results)),
                operands,
            )

    def ours(self, arrays):
        found = {}
        for call, operands in self.calls(
            "cuda" if jax.default_backend() == "gpu" else "cpu", arrays
        ):
            assert call.folding.problem.in_fp8 == self.fp8
            found |= jax.jit(call.emit)(operands)
        return {name: np.asarray(a).reshape(-1, *a.shape[2:]) for name, a in found.items()}


@dataclasses.dataclass(frozen=True)
class Standardised(Served):
    """The forward call, which also standardises its kernel."""

    kernel_dtype: str = "float32"
    is_scaled: bool = True

    def arrays(self, mean=3):
        arrays, outputs = super().arrays(mean), self.conv.w[-1:]
        w = 30 * normal(10, outputs) + normal(11, outputs) * normal(1, self.conv.w)
        arrays["w"] = w.astype(self.kernel_dtype)
        return arrays | ({"kernel_scale": normal(12, outputs, scale=0.1)} if self.is_scaled else {})

    def problem(self):
        own = super().problem()
        inputs = dict(own.inputs) | {"w": np.dtype(self.kernel_dtype)}
        inputs |= {"kernel_scale": np.dtype("float32")} if self.is_scaled else {}
        return dataclasses.replace(
            own,
            inputs=tuple(inputs.items()),
            options=own.options._replace(wide_kernel=self.kernel_dtype != self.conv.dtype),
            prior=own.prior if self.activation or self.is_affine else None,
            kernel_norm=NormProblem(
                np.float32, (), None, None, "batch norm", (), 1, 1, True, EPSILON
            ),
        )

    def calls(self, platform, arrays):
        return [next(super().calls(platform, arrays))]

    def kernel(self, arrays):
        """As it is rounded."""
        w, axes = wide(arrays["w"]), tuple(range(len(self.conv.w) - 1))
        w = (w - w.mean(axes)) / np.sqrt(w.var(axes) + EPSILON)
        return (w * arrays.get("kernel_scale", 1)).astype(self.conv.dtype)

    def exact(self, arrays, ours):
        return {"y": super().exact(arrays | {"w": self.kernel(arrays)}, ours)["y"]}
