"""Prints what is left to XLA's own kernels in a step of the benchmark, and its temporary memory.

It needs JAX's CUDA plugin, but no GPU. Without one, XLA's convolutions get no workspace.
"""

import argparse
import collections

from helpers.gpu_programs import compiled_for_gpu
from helpers.hlo import launches

from jaxconv._bench import steps
from jaxconv._bench.models.published import PUBLISHED

MODELS = steps.MODELS | PUBLISHED


def report(name, is_ours):
    network, carried, batch = steps.prepare(MODELS[name])
    compiled = compiled_for_gpu(steps.training_step(network, is_ours), carried, *batch)
    moved = collections.Counter()
    for kind, source, size in launches(compiled):
        moved[f"{kind}, {'backward' if 'transpose(' in source else 'forward'}"] += size
    temporary = compiled.memory_analysis().temp_size_in_bytes
    print(f"{name}: XLA moves {moved.total() / 1e6:,.0f} MB; {temporary / 1e6:,.0f} MB temporary")
    for kind, size in moved.most_common():
        if size > moved.total() / 100:
            print(f"{size / 1e6:10,.0f} MB  {kind}")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("models", nargs="+", choices=MODELS, metavar="MODEL")
    parser.add_argument("--stock", action="store_true", help="without accelerate")
    arguments = parser.parse_args()
    for name in arguments.models:
        report(name, not arguments.stock)
