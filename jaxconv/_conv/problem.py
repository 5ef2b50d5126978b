"""The static description of a convolution."""

import dataclasses
import math
from collections.abc import Collection, Sequence
from typing import Any, NamedTuple

import jax

from jaxconv._arrays import Arrays, Results, Shape, own_batch
from jaxconv._conv import kernels, windows
from jaxconv._conv.geometry import Axis, Geometry
from jaxconv._core import native
from jaxconv._core.arguments import is_static
from jaxconv._core.problem import Problem
from jaxconv._sharding.split import GROUPS, INPUTS, OUTPUTS, Role, Split
from jaxconv._stages.epilogue import saves_output

# Stands in for a symbolic batch: what suits only small calls would cost large ones much more.
_ASSUMED_BATCH = 64
# An x this large is worth the host's time for another call, which lets XLA reuse its memory.
_LEAST_REUSED_BYTES = 128 << 20


def assumed(size: Any) -> int:
    return size if isinstance(size, int) else _ASSUMED_BATCH


def move_axis(array: jax.Array, source: int, destination: int) -> jax.Array:
    """`jnp.moveaxis` without its `jit`, which takes as long to trace as a convolution."""
    order = list(range(array.ndim))
    order.insert(destination % array.ndim, order.pop(source))
    return jax.lax.transpose(array, order)


class Form(NamedTuple):
    """The planner's rewrite and layouts; see csrc/conv/form.h. The defaults suit plain JAX."""

    rewrite: str = ""
    blocks: Sequence[int] = ()
    spare_channels: int = 0
    spare_outputs: int = 0
    kernel_layout: str = "kio"
    planar: bool = False
    is_matrix_product: bool = False
    beats_adding: bool = False
    rounding_passes: Sequence[str] = ()
    takes_expression: bool = False
    gathers_padding: bool = False


@dataclasses.dataclass(frozen=True)
class ConvProblem(Problem):
    op = "convolution"
    core_inputs = ("x", "w")

    geometry: Geometry
    # If so, y is the input gradient of `geometry`: x lies on its output side, y on its input side.
    transposed: bool
    precision: tuple[Any, Any] = (jax.lax.Precision.DEFAULT, jax.lax.Precision.DEFAULT)
    is_exact: bool = False  # whether the engines keep float32 whatever the precision
    planar: bool = False  # whether channels come first
    kernel_layout: str = "kio"  # as in kernels.py
    # The layout in which the caller has the kernel, if it is Flax's or Equinox's.
    stored_layout: str | None = None
    in_fp8: bool = False  # whether y, or going backward dx, is so. Only lowering sets it.
    keeps_wide_kernel: bool = False  # even where cuDNN would be faster with a rounded one
    # An axis of x, and so many positions or channels before its own, which lie in the input `head`.
    join: tuple[int, int] | None = None

    def form(self, platform: str, batch: Any = 1, instances: int = 1) -> Form:
        if native.module is None:
            return Form()
        is_whole = not self.join and max(self.geometry.each("repeats")) == 1
        planar, where = (
            self.planar and is_whole and not self.stages,
            (platform, self.options.in_model),
        )
        return Form(*native.module.conv_form(self._as_pass(batch, instances, planar), *where))

    def cost(self, batch: Any, instances: int = 1, adds: bool = False) -> float:
        """A GPU's microseconds for the forward pass, which `adds` a residual or not."""
        return native.module.conv_cost(self._as_pass(batch, instances, False), adds)

    def _as_pass(self, batch: Any, instances: int, planar: bool) -> tuple[Any, ...]:
        return (
            self.geometry,
            self.dtype.name,
            self.tf32,
            self.transposed,
            planar,
            assumed(batch),
            instances,
            self._fp8_wish,
            self.stored_layout or "kio",
        )

    @property
    def _fp8_wish(self) -> str:
        """A layer that asks for the highest precision keeps it."""
        if not (self.options.fp8 and self.tf32):
            return "never"
        return "if wide" if self.options.implementation == "native" else "if faster"

    def _takes_fp8(self, platform: str, batch: Shape, results: Results) -> bool:
        names = dict(results).keys()
        if self._fp8_wish == "never" or not names & {"y", "preactivation", "dx"}:
            return False
        emulates = platform == "cpu" and self._fp8_wish == "if wide" and native.module
        if not (emulates or native.has_fp8(platform)):
            return False
        forward = self._as_pass(math.prod(batch), 1, self.planar)
        return native.module.conv_takes_fp8(forward, "dx" in names, platform)

    def lowered_for(self, platform: str | None, batch: Shape, results: Results) -> "ConvProblem":
        instances = math.prod(own_batch(batch, dict(results)["dw"])) if "dw" in dict(results) else 1
        instances = instances if isinstance(instances, int) else 2
        form = self.form(platform, math.prod(batch), instances) if platform else Form()
        laid_out = dataclasses.replace(self, planar=form.planar, kernel_layout=form.kernel_layout)
        if platform and laid_out._takes_fp8(platform, batch, results):
            laid_out = dataclasses.replace(laid_out, in_fp8=True)
        if not self.options.wide_kernel or not results or (platform and self.keeps_wide_kernel):
            return laid_out
        others = dict(results).keys() & {"y", "dx", "dw"} - set(form.rounding_passes)
        # XLA and cuDNN take only one dtype, and per-example gradients are smaller in 16 bits.
        if platform is None or instances > 1 or (platform == "cuda" and others):
            inputs = dict(self.inputs) | {"w": self.dtype}
            return dataclasses.replace(laid_out, inputs=tuple(inputs.items()))
        return laid_out

    def converted(self, arrays: Arrays, to: "ConvProblem") -> Arrays:
        rank, converted = len(self.geometry.axes), dict(arrays)
        for name, array in arrays.items():
            if self.item_dtype(name) != to.item_dtype(name):
                converted[name] = array = array.astype(to.item_dtype(name))
            if self.primal(name) == "w" and self.kernel_layout != to.kernel_layout:
                converted[name] = self.rearranged(array, self.kernel_layout, to.kernel_layout)
            elif not self.is_parameter(name) and self.planar != to.planar:
                move = (-1 - rank, -1) if self.planar else (-1, -1 - rank)
                converted[name] = move_axis(array, *move)
        return converted

    def shielded(self, results: Arrays) -> Arrays:
        """Transposes dw to the stored layout in a kernel of its own.

        XLA would fuse that into the optimizer's update, which then cannot work in place: it copies
        the parameter and each of its moments.
        """
        own, stored = self.kernel_layout, self.stored_layout or self.kernel_layout
        if "dw" not in results or own == stored or not self.options.in_model:
            return results
        dw = self.rearranged(results["dw"], own, stored)
        # Flat, or XLA would choose a layout that moves the transposition past the barrier.
        dw = jax.lax.optimization_barrier(jax.lax.reshape(dw, (dw.size,))).reshape(dw.shape)
        return {**results, "dw": self.rearranged(dw, stored, own)}

    def rearranged(self, kernel: jax.Array, source: str, target: str) -> jax.Array:
        return kernels.rearranged(kernel, len(self.geometry.axes), source, target)

    @property
    def is_forward_only(self) -> bool:
        return "scale" in self.input_names

    @property
    def stages(self) -> tuple[str, ...]:
        return tuple(name for name in super().stages if name != "head")

    @property
    def tf32(self) -> bool:
        return not self.is_exact and jax.lax.Precision.HIGHEST not in self.precision

    @property
    def linear(self) -> "ConvProblem":
        """The same without the activation."""
        inputs = tuple(pair for pair in self.inputs if pair[0] not in self.coefficients)
        return dataclasses.replace(self, activation=None, inputs=inputs)

    @property
    def bare(self) -> "ConvProblem":
        """The same without any stage."""
        inputs = tuple(pair for pair in self.inputs if pair[0] in (*self.core_inputs, "head"))
        return dataclasses.replace(self, activation=None, inputs=inputs)

    def with_input_dilation(self, dilation: Shape) -> "ConvProblem":
        """That is the input gradient of a strided convolution, so no zeros are inserted."""
        if max(dilation) == 1:
            return self
        geometry = self.geometry.transposed(dilation)
        stored = kernels.SWAPPED.get(self.stored_layout or "") if geometry.groups == 1 else None
        return dataclasses.replace(self, geometry=geometry, transposed=True, stored_layout=stored)

    @property
    def swapped_layout(self) -> str | None:
        """In which its kernel is that of the transposed convolution, if there is one."""
        return kernels.SWAPPED.get(self.kernel_layout) if self.geometry.groups == 1 else None

    @property
    def backwards(self) -> "ConvProblem | None":
        """Without strides, dx is a convolution of dy, to which the engines can add a residual."""
        g = self.geometry
        if (
            self.transposed
            or self.activation
            or self.join
            or max(g.each("stride")) > 1
            or g.is_depthwise
        ):
            return None
        mirrored = g.transposed((1,) * len(g.axes))
        if not (g.is_invertible and all(a.is_gatherable for a in g.axes + mirrored.axes)):
            return None
        inputs, stored = (*self.inputs[:2], ("residual", self.dtype)), self.swapped_layout
        return dataclasses.replace(
            self,
            inputs=inputs,
            geometry=mirrored,
            kernel_layout=stored or "kio",
            stored_layout=stored,
        )

    def item_shape(self, name: str) -> Shape:
        g, name = self.geometry, self.primal(name)
        if name == "w":
            sizes = g.each("kernel"), g.in_channels // g.groups, g.out_channels
            return kernels.in_order(self.kernel_layout, *sizes)
        if self.join and name in ("x", "head"):
            (axis, length), whole = self.join, [*g.each("input"), g.in_channels]
            whole[axis] = length if name == "head" else whole[axis] - length
            return tuple(whole)
        if (name == "x") != self.transposed:
            shape = (*(a.input // a.repeats for a in g.axes), g.in_channels)
        else:
            shape = (*g.each("output"), g.out_channels)
        if self.is_parameter(name):
            return shape[-1:]
        return (shape[-1], *shape[:-1]) if self.planar else shape

    @property
    def channel_roles(self) -> tuple[Role, Role]:
        """Of the geometry's inputs and outputs."""
        if self.geometry.groups > 1:
            return GROUPS, GROUPS
        return (OUTPUTS, INPUTS) if self.transposed else (INPUTS, OUTPUTS)

    def item_roles(self, name: str) -> tuple[Role, ...]:
        (inputs, outputs), name = self.channel_roles, self.primal(name)
        positions = range(len(self.geometry.axes))
        if name == "w":
            own = None if inputs == GROUPS else inputs
            return kernels.in_order(self.kernel_layout, [None for _ in positions], own, outputs)
        channels = inputs if (name in ("x", "head")) != self.transposed else outputs
        if self.is_parameter(name):
            return (channels,)
        return (channels, *positions) if self.planar else (*positions, channels)

    def refusal_of(self, split: Split) -> str:
        g = self.geometry
        if not g.is_invertible:
            return "its padding is neither zeros nor circular"
        sizes = (GROUPS, g.groups), *zip(self.channel_roles, g[1:3], strict=True)
        uneven = next(filter(None, (split.uneven(*size) for size in sizes)), "")
        return (
            f"of its groups or channels, {uneven}" if uneven else windows.refusal_of(g.axes, split)
        )

    def on_shard(self, axes: tuple[Axis, ...]) -> "ConvProblem":
        """With a shard's channels, and these axes."""
        assert self.split
        g, (inputs, outputs) = self.geometry, map(self.split.shards, self.channel_roles)
        sizes = (
            g.in_channels // inputs,
            g.out_channels // outputs,
            g.groups // self.split.shards(GROUPS),
        )
        return dataclasses.replace(self, geometry=Geometry(axes, *sizes), split=None)

    def worth_a_call(self, batch: Shape, results: Results) -> Results:
        """In one call, a large dx could not take the place of x, which only dw reads.

        Per-example gradients that outweigh x and dy would sit beside all earlier activations.
        """
        summed = dict(results).get("dw")
        if summed is None or "dx" not in dict(results) or not self.options.in_model:
            return ()
        x, y, w = (math.prod(self.item_shape(name)) for name in "xyw")
        if self.activation or not is_static((*batch, x, y)):
            return ()
        samples, total = math.prod(batch[i] for i in summed), math.prod(batch)
        is_large = total * x * self.dtype.itemsize >= _LEAST_REUSED_BYTES
        # A depthwise kernel makes both gradients in one pass over dy.
        frees_x = is_large and not self.geometry.is_depthwise
        is_worth = frees_x or (samples < total and w > samples * (x + y))
        return tuple(result for result in results if result[0] in ("dw", "dbias") and is_worth)

    def saved(self, gradients: Collection[str]) -> tuple[str, ...]:
        needed = {"w"} if "dx" in gradients or "dhead" in gradients else set()
        if "dw" in gradients:
            needed.update(("x", "head")[: 1 + bool(self.join)])
        if self.activation and gradients:
            if saves_output(self.activation):
                needed.add("y")
            elif self.geometry.is_depthwise and "residual" not in self.input_names:
                needed.update(self.input_names)  # Recomputing costs less than a pass over memory.
            else:
                needed.add("preactivation")
            needed.update(self.coefficients)
        names = "x", "head", "w", "bias", *self.coefficients, "y", "preactivation"
        return tuple(name for name in names if name in needed)

    def kernel_gradients(self, gradients: Collection[str]) -> tuple[str, ...]:
        # The epilogue's gradients alone are plain sums, unless it takes a convolution to get there.
        rest = tuple(name for name in gradients if name != "dresidual")
        return rest if {"x", "w"} & set(self.saved(rest)) else ()

    def attributes(self, is_backward: bool = False) -> dict[str, Any]:
        g = self.geometry
        return {
            "strides": g.each("stride"),
            "dilations": g.each("dilation"),
            "padding_low": g.each("low"),
            "padding_high": g.each("high"),
            **({"padding_modes": g.each("mode")} if any(g.each("mode")) else {}),
            **({"join_axis": self.join[0]} if self.join else {}),
            **({"repeats": g.each("repeats")} if max(g.each("repeats")) > 1 else {}),
            "groups": g.groups,
            "kernel_layout": self.kernel_layout,
            "channels_last": int(not self.planar),
            "transposed": int(self.transposed),
            **super().attributes(is_backward),
            "tf32": int(self.tf32),
            "deterministic": int(self.options.deterministic),
            "autotune": int(self.options.autotune),
            **({"fp8": 1} if self.in_fp8 else {}),
        }
