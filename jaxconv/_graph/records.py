"""What `explain` returns."""

import dataclasses
from typing import Any


@dataclasses.dataclass(frozen=True)
class Record:
    """One convolution or group norm."""

    name: str  # from `jax.named_scope`; linen sets it to the module's path
    op: str  # "convolution" or "group norm"
    shapes: tuple[tuple[Any, ...], ...]  # the input's, and a convolution's kernel's and result's
    dtype: str
    engines: tuple[str, ...]  # of all passes; "xla" for a fallback
    fused: tuple[str, ...] = ()
    gradients: tuple[str, ...] = ()  # the inputs whose gradients jaxconv computes
    skipped: tuple[str, ...] = ()  # its other inputs
    reason: str = ""  # why no tuned kernel runs


def _cell(value: Any) -> str:
    if isinstance(value, str):
        return value
    return ", ".join(v if isinstance(v, str) else "×".join(map(str, v)) for v in value)


class Explanation(list[Record]):
    """A list that prints as a table."""

    def __repr__(self) -> str:
        if not self:
            return "no convolutions or group norms"
        columns = [
            [field.name, *(_cell(getattr(record, field.name)) for record in self)]
            for field in dataclasses.fields(Record)
        ]
        padded = [
            [cell.ljust(max(map(len, column))) for cell in column]
            for column in columns
            if any(column[1:])
        ]
        return "\n".join("  ".join(row).rstrip() for row in zip(*padded, strict=True))
