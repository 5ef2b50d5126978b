"""Convolutions whose x is stored in two parts, or without its repeats."""

import dataclasses
from unittest import mock

import jax.numpy as jnp
import numpy as np

import jaxconv
from helpers.cases import Case, Conv
from jaxconv._graph.passes import concatenation, upsampling


@dataclasses.dataclass(frozen=True)
class Gathered(Case):
    """A subclass says how the convolution's x follows from the stored arrays."""

    conv: Conv

    def __getattr__(self, name):
        return getattr(self.conv, name)

    @property
    def rounding(self):
        return self.conv.rounding

    @property
    def lax_is_right(self):
        return self.conv.lax_is_right

    def avoid_kinks(self, inputs, dy):
        self.conv.avoid_kinks(self._whole(np, **inputs), dy)

    def inputs(self):
        inputs = self.conv.inputs()
        return inputs | self.stored(inputs["x"])

    def plain(self, **inputs):
        return self.conv.plain(**self._whole(jnp, **inputs))

    def is_gathered(self):
        with jaxconv.options(implementation="native"):
            return self.name in self._accelerated(self.inputs(), jaxconv.explain)[0].fused

    def ours(self, **inputs):
        assert self.name in self._accelerated(inputs, jaxconv.explain)[0].fused
        return self._accelerated(inputs, lambda function: function)

    def _accelerated(self, inputs, transform):
        """Without the rewrites that would come first."""

        def layer():
            whole, case = self._whole(jnp, **inputs), self.conv
            if not case.modes:
                return case.plain(**whole)
            for axis, (pair, mode) in enumerate(zip(case.pads, case.modes, strict=True), 1):
                widths = [pair if i == axis else (0, 0) for i in range(len(case.x))]
                whole["x"] = whole["x"] if mode == "zeros" else jnp.pad(whole["x"], widths, mode)
            return case._copied()[0].plain(**whole)

        with (
            mock.patch.object(concatenation._Split, "follow", lambda _: False),
            mock.patch.object(upsampling.Chain, "in_full_precision", lambda _: None),
        ):
            return transform(jaxconv.accelerate(layer))()

    def exact(self, **inputs):
        y, pullback = self.conv.exact(**self._whole(np, **inputs))
        return y, lambda dy: (found := pullback(dy)) | self.folded(found["x"])


@dataclasses.dataclass(frozen=True)
class Joined(Gathered):
    axis: int
    length: int = 2  # of the head
    name = "concatenation"

    def stored(self, x):
        return dict(zip(("head", "x"), np.split(x, [self.length], self.axis), strict=True))

    folded = stored

    def _whole(self, module, head, x, **others):
        return {"x": module.concatenate([head, x], self.axis), **others}


@dataclasses.dataclass(frozen=True)
class Repeated(Gathered):
    factors: tuple
    name = "upsampling"

    @property
    def rounding(self):
        """Each copy's gradient is rounded before their sum, as in stock."""
        return max(self.conv.rounding, float(jnp.finfo(self.dtype).eps))

    def stored(self, x):
        return {"x": x[:, *(slice(None, None, factor) for factor in self.factors)]}

    def folded(self, dx):
        shape = [
            n for size, f in zip(dx.shape[1:], self.factors, strict=False) for n in (size // f, f)
        ]
        return {"x": dx.reshape(len(dx), *shape, -1).sum(tuple(range(2, len(shape) + 1, 2)))}

    def _whole(self, module, x, **others):
        for axis, factor in enumerate(self.factors, 1):
            x = module.repeat(x, factor, axis) if factor > 1 else x
        return {"x": x, **others}


def _conv(x, w, **keywords):
    return Conv(x, w, **{"dtype": "bfloat16", "precision": None} | keywords)


VOLUME = _conv((3, 5, 9, 11, 24), (3, 3, 3, 24, 16))
WIDE = {
    "frames": Joined(dataclasses.replace(VOLUME, padding=((0, 0), (1, 1), (1, 1))), 1),
    "rows-strided": Joined(dataclasses.replace(VOLUME, stride=2), 2, 3),
    "columns-dilated": Joined(dataclasses.replace(VOLUME, rhs_dilation=2), 3, 7),
    "channels": Joined(_conv((3, 19, 21, 136), (3, 3, 136, 72), bias="float32"), 3, 64),
    "channels-uneven": Joined(_conv((2, 70, 104), (1, 104, 200), activation="relu"), 2, 48),
    "channels-wrapped": Joined(_conv((2, 9, 12, 32), (3, 3, 32, 16), modes=("wrap",) * 2), 3, 16),
    "rows-reflected": Joined(_conv((2, 9, 12, 16), (3, 3, 16, 16), modes=("reflect",) * 2), 1),
    "doubled": Repeated(_conv((3, 18, 22, 72), (3, 3, 72, 40), bias="float32"), (2, 2)),
    "tripled-strided": Repeated(_conv((2, 99, 32), (5, 32, 16), stride=2), (3,)),
    "repeated-frames": Repeated(dataclasses.replace(VOLUME, activation="silu"), (5, 3, 1)),
    "doubled-reflected": Repeated(
        _conv((2, 8, 12, 16), (3, 3, 16, 16), modes=("reflect",) * 2), (2, 2)
    ),
}
NARROW = {
    "rgb-frames": Joined(_conv((3, 5, 9, 11, 3), (3, 3, 3, 3, 5)), 1),
    "groups": Joined(_conv((3, 9, 11, 24), (3, 3, 8, 24)), 2),
    "depthwise": Joined(_conv((3, 40, 6), (4, 1, 6), padding="VALID"), 1, 3),
    "channels-odd": Joined(_conv((2, 12, 17, 11), (3, 3, 11, 8)), 3, 3),
    "channels-even": Joined(_conv((2, 12, 17, 16), (3, 3, 16, 8)), 3, 6),
    "doubled-rgb": Repeated(_conv((2, 12, 38, 3), (3, 3, 3, 5), rhs_dilation=2), (2, 2)),
    "doubled-depthwise": Repeated(_conv((2, 12, 10, 16), (3, 3, 1, 16)), (2, 2)),
}


def case_of(name, dtype):
    case = (WIDE | NARROW)[name]
    return dataclasses.replace(case, conv=dataclasses.replace(case.conv, dtype=dtype))
