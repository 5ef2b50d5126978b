"""How many devices a program that is being lowered has."""

import math
from typing import Any


def program_devices(axis_context: Any) -> int:
    return getattr(axis_context, "num_devices", None) or axis_context.mesh.size


def automatic_devices(axis_context: Any, mesh: Any) -> int:
    """Over how many devices XLA's partitioner, and not the types, may spread a call."""
    if hasattr(axis_context, "num_devices"):
        devices = axis_context.num_devices
    else:
        sizes = axis_context.mesh.shape
        devices = math.prod(n for axis, n in sizes.items() if axis not in axis_context.manual_axes)
    return max(devices // math.prod(mesh.shape[axis] for axis in mesh.explicit_axes), 1)
