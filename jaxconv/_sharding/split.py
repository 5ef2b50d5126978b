"""How a call's arrays lie over a mesh.

Each axis of each array has a *role*, and a split gives mesh axes to roles:

- a batch axis is a negative number, counted from the innermost one, so that `vmap` changes none;
- an axis of positions is a number from 0 up;
- channels are `INPUTS` or `OUTPUTS` in a dense convolution, and `GROUPS` everywhere else;
- None is never split, as a kernel's taps are not.
"""

import math
from collections.abc import Collection, Iterable, Mapping, Sequence
from typing import Any, NamedTuple

from jaxconv._sharding.types import spec_of

Role = int | str | None
MeshAxes = tuple[Any, ...]  # their names
Spec = Sequence[MeshAxes]  # for each axis of an array

INPUTS, OUTPUTS, GROUPS = "input channels", "output channels", "channels"


def as_spec(entries: Iterable[Any]) -> list[MeshAxes]:
    """From those of a `PartitionSpec`."""
    return [
        () if entry is None else entry if isinstance(entry, tuple) else (entry,)
        for entry in entries
    ]


def typed_spec(aval: Any) -> list[MeshAxes]:
    return as_spec(spec_of(aval))


def is_position(role: Role) -> bool:
    return isinstance(role, int) and role >= 0


class Split(NamedTuple):
    mesh: Any  # an abstract one
    # Batch axes are here only with auto mesh axes. The arrays' types tell of explicit ones.
    roles: tuple[tuple[Role, MeshAxes], ...] = ()
    gathers: bool = False  # whether x comes split along channels that the call needs whole
    refusal: str = ""  # If there is one, XLA gets the call in plain JAX.

    def of(self, role: Role) -> MeshAxes:
        return dict(self.roles).get(role, ())

    def shards(self, role: Role) -> int:
        return math.prod(self.mesh.shape[name] for name in self.of(role))

    @property
    def positions(self) -> MeshAxes:
        return tuple(name for role, names in self.roles if is_position(role) for name in names)

    @property
    def is_typed(self) -> bool:
        """Whether any role has an explicit mesh axis."""
        return any(name in self.mesh.explicit_axes for _, names in self.roles for name in names)

    @property
    def can_be_padded(self) -> bool:
        """Whether it splits positions that may be made longer. Types would not take that."""
        return bool(self.positions) and not self.is_typed

    def uneven(self, role: Role, size: Any) -> str:
        """A refusal, if the role's shards would differ in size."""
        count = self.shards(role)
        return "" if size % count == 0 else f"{size} does not divide into {count} equal shards"

    def spec(self, roles: Sequence[Role], only: Collection[Any]) -> list[MeshAxes]:
        return [tuple(name for name in self.of(role) if name in only) for role in roles]

    @classmethod
    def following(cls, mesh: Any, arrays: Mapping[str, Mapping[Role, MeshAxes]]) -> "Split":
        """As x lies, then y. A mesh axis goes to one role, and parameters only break a tie."""
        x, y, w = (arrays.get(name, {}) for name in "xyw")
        wishes = [*x.items(), *y.items()]
        wishes.sort(key=lambda wish: isinstance(wish[0], str) and w.get(wish[0]) != wish[1])
        roles: dict[Role, MeshAxes] = {}
        used: set[Any] = set()
        for role, names in wishes:
            if names and role is not None and role not in roles and used.isdisjoint(names):
                roles[role] = names
                used.update(names)
        for role in [role for role in roles if isinstance(role, int) and role < 0]:
            roles[role] = tuple(name for name in roles[role] if name in mesh.auto_axes)
        kept = tuple((role, names) for role, names in roles.items() if names)
        return cls(mesh, kept, gathers=bool(x.get(INPUTS)) and INPUTS not in roles)
