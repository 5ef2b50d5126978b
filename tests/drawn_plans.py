"""Asks the planner about drawn layers, and prints each one that would get no tuned plan on a GPU.

It needs no GPU. `JAXCONV_GPU_CAPABILITY` gives it a smaller one's limits.
"""

import argparse
from unittest import mock

import jax
import numpy as np

import jaxconv
from jaxconv._bench import draw, with_jax
from jaxconv._core import native

FASTER_IN_XLA = ("matrix product", "runs of positions are not whole vectors")


def faults_of(row):
    faults, plan = [], native.plan

    def spy(target, platform, in_model, *call):
        planned = plan(target, platform, in_model, *call)
        if any(choice in planned.reason for choice in FASTER_IN_XLA):
            return planned
        if planned.reason:
            faults.append(planned.reason)
        elif "_conv_" in target and "none" in (engines := native.module.engines_with_plans(*call)):
            faults.append(f"of {planned.engines}, its passes get {engines}")
        return planned

    of = lambda shape, dtype=row.dtype: jax.ShapeDtypeStruct(shape, dtype)
    if row.is_norm:
        parameters = [of((row.features_in,), np.float32)] * len(row.norm_parameters)
    else:
        parameters = [of(row.w_shape), of((row.features_out,))][: 1 + row.bias]
    arguments = [of(row.x_shape)], [of(row.y_shape)], [parameters]
    with mock.patch.object(native, "plan", spy):
        assert jaxconv.explain(with_jax._program(row, True), "cuda")(*arguments)
    return sorted(set(faults))


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("seed", type=int)
    parser.add_argument("count", type=int)
    seed, count = vars(parser.parse_args()).values()
    rows = draw.draw(seed, count) + draw.draw(seed, count // 2, "lopsided")
    rows += draw.draw(seed, count // 5, "norms")
    for row in rows:
        if faults := faults_of(row):
            print(row, *faults, sep="\n  ", flush=True)
    print(f"asked about {len(rows)} layers")
