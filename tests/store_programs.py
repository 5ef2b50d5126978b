"""Exports the programs that later releases must still run. Use the oldest supported JAX."""

import pathlib
import sys

import jax
from layers import LAYERS, grad_of

import jaxconv

if __name__ == "__main__":
    folder = pathlib.Path(__file__).parent / "stored" / sys.argv[1]
    folder.mkdir()
    jax.config.update("jax_traceback_in_locations_limit", 0)
    jaxconv.set_options(implementation="native")
    for name, layer in LAYERS.items():
        exported = jax.export.export(
            jax.jit(grad_of(layer.ours)),
            platforms=("cpu", "cuda"),
            disabled_checks=jaxconv.export_checks(),
        )(*layer.args)
        (folder / f"{name}.bin").write_bytes(exported.serialize())
