"""The static description of one call: its core, and the stages that its inputs name.

It is all that the shared machinery knows of an op. C++ reads the same value from the custom call.

Arrays travel by name: inputs such as `x` and `bias`, the output `y`, and whatever else the forward
pass saves. The tangent or gradient of `x` is `dx`.

A call that *forks* also returns x itself, as `skip`, for x's later readers. Their gradient then
comes back to it as `dskip`, and its backward pass adds that to `dx` without a pass over memory.

Every array has the same number of leading *batch axes*, and then its item shape. There is one batch
axis to begin with, and each `vmap` adds another. Data has them in full. A parameter has size 1
along those that share it, as in NumPy's broadcasting, and its gradient along those that are summed.
"""

import abc
import dataclasses
from collections.abc import Collection, Hashable
from typing import Any, ClassVar

import jax
import numpy as np

from jaxconv import _stages
from jaxconv._arrays import Arrays, Results, Shape
from jaxconv._core.options import Options
from jaxconv._sharding.split import Role, Split
from jaxconv._stages.activations import AnyActivation, attributes_of, coefficients_of, name_of


@dataclasses.dataclass(frozen=True)
class Problem(abc.ABC):
    core_inputs: ClassVar[tuple[str, ...]]  # x, and any parameter of the core's own
    is_public: ClassVar[bool] = True  # If not, "native" takes it where it can, and never insists.
    may_leave_stages: ClassVar[bool] = True  # to XLA, around a call of the bare op

    dtype: np.dtype  # of y
    inputs: tuple[tuple[str, np.dtype], ...]  # those that the call has
    activation: AnyActivation
    options: Options
    forks: bool = dataclasses.field(default=False, kw_only=True)
    # None where at most the batch is split, by the types or along its outermost axis.
    split: Split | None = dataclasses.field(default=None, kw_only=True)

    @property
    @abc.abstractmethod
    def op(self) -> str:
        """What messages and `explain` call it."""

    @property
    def outputs(self) -> tuple[str, ...]:
        """The forward results that the caller gets, and may differentiate."""
        return ("y",)

    @property
    def cancelled(self) -> tuple[str, ...]:
        """The inputs that y does not depend on, but for rounding."""
        return ()

    @property
    def is_forward_only(self) -> bool:
        """Whether no backward pass has its stages. Its derivatives are then those of its parts."""
        return False

    @property
    def has_forward_kernel(self) -> bool:
        return True

    @property
    def input_names(self) -> tuple[str, ...]:
        return tuple(name for name, _ in self.inputs)

    @property
    def coefficients(self) -> tuple[str, ...]:
        return coefficients_of(self.activation)

    @property
    def stages(self) -> tuple[str, ...]:
        names = (
            name for name in self.input_names if name not in self.core_inputs + self.coefficients
        )
        return (*names, *filter(None, [name_of(self.activation)]))

    def primal(self, name: str) -> str:
        """`x` for `dx` and `dskip`, and so on; any other name as it is."""
        return "x" if name == "dskip" else name.removeprefix("d")

    def is_parameter(self, name: str) -> bool:
        return self.primal(name) in (*self.core_inputs[1:], *_stages.PARAMETERS)

    def item_dtype(self, name: str) -> np.dtype:
        return dict(self.inputs).get(self.primal(name), self.dtype)

    def batch_shape(self, name: str, array: Any) -> Shape:
        return array.shape[: array.ndim - len(self.item_shape(name))]

    def shared_axes(self, name: str, batch: Shape) -> tuple[int, ...]:
        """The batch axes that a forward result spans, along which it has size 1."""
        return ()

    def alike_over(self, name: str) -> tuple[Hashable, ...]:
        """The manual axes of the mesh along which a result does not vary, though x does."""
        return ()

    def total(self, name: str, parts: jax.Array, axes: tuple[int, ...]) -> jax.Array:
        """A result that spans batch axes, from those of equal parts of the batch."""
        return parts.sum(axes)

    def data_name(self, names: Collection[str]) -> str | None:
        """The first of `names` that has the batch axes in full."""
        return next((name for name in names if not self.is_parameter(name)), None)

    @abc.abstractmethod
    def item_shape(self, name: str) -> Shape:
        """An array's shape behind the batch axes."""

    @abc.abstractmethod
    def item_roles(self, name: str) -> tuple[Role, ...]:
        """Those of the axes behind the batch axes."""

    def roles(self, name: str, array: Any) -> tuple[Role, ...]:
        """Of all axes. Those that a parameter is shared along have none."""
        batch, is_parameter = self.batch_shape(name, array), self.is_parameter(name)
        own = (None if is_parameter and n == 1 else i for i, n in enumerate(batch, -len(batch)))
        return (*own, *self.item_roles(name))

    @abc.abstractmethod
    def refusal_of(self, split: Split) -> str:
        """Why the kernels cannot run on such shards of positions or channels; empty if they can."""

    def refusal_on(self, devices: int) -> str:
        """Why XLA must get the call, if it may split it over so many devices; or empty."""
        return self.split.refusal if self.split else ""

    def lowered_for(self, platform: str | None, batch: Shape, results: Results) -> "Problem":
        """The problem in the planner's layouts for that platform; for None, in the plain forms'."""
        return self

    def converted(self, arrays: Arrays, to: Any) -> Arrays:
        """This problem's arrays as those of `to`, which differs by `lowered_for` at most."""
        return arrays

    def shielded(self, results: Arrays) -> Arrays:
        """A call's results on one GPU, kept out of fusions that would cost more than they save."""
        return results

    @property
    def backwards(self) -> "Problem | None":
        """The problem whose y is dx + dskip, if the kernels of this one's gradient cannot add."""
        return None

    def worth_a_call(self, batch: Shape, results: Results) -> Results:
        """Some of the results, if they get a call of their own so that XLA can save memory."""
        return ()

    @abc.abstractmethod
    def saved(self, gradients: Collection[str]) -> tuple[str, ...]:
        """What these gradients need besides `dy`."""

    def backward_operands(self, gradients: Collection[str]) -> tuple[str, ...]:
        """All that these gradients read, of which a call may lack `dskip`."""
        return ("dy", *self.saved(gradients), *["dskip"] * ("dx" in gradients))

    @abc.abstractmethod
    def kernel_gradients(self, gradients: Collection[str]) -> tuple[str, ...]:
        """Those of the gradients that are worth a custom call."""

    def attributes(self, is_backward: bool = False) -> dict[str, Any]:
        """The custom calls' attributes. Exported programs store them, so they never change."""
        return attributes_of(self.activation, is_backward)
