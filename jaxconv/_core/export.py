"""Support for `jax.export`."""

import jax

_TARGETS = [
    f"jaxconv_{op}_{direction}{suffix}"
    for op, suffix in (("conv", ""), ("conv", "_uncaptured"), ("group_norm", ""))
    for direction in ("forward", "backward")
]


def export_checks() -> list[jax.export.DisabledSafetyCheck]:
    """The `disabled_checks` with which `jax.export.export` accepts jaxconv's custom calls.

    The exported program runs wherever this or a later release of jaxconv has been imported.
    """
    return [jax.export.DisabledSafetyCheck.custom_call(target) for target in _TARGETS]
