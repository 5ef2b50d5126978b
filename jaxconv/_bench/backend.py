"""Keeps every side of a comparison on the same kind of device."""

import jax


def require(backend: str) -> None:
    """For a new process: JAX takes the CPU if it cannot start on the GPU, as on a full one."""
    if (found := jax.default_backend()) != backend:
        raise RuntimeError(f"the benchmark runs on the {backend}, but this process has the {found}")


def for_torch() -> str:
    return "cuda" if jax.default_backend() == "gpu" else "cpu"
