import collections
import gc
import os
import zlib

# Test processes share one GPU, and have a core each.
os.environ.setdefault("XLA_PYTHON_CLIENT_PREALLOCATE", "false")
os.environ.setdefault("OPENBLAS_NUM_THREADS", "1")

os.environ.setdefault(
    "JAXCONV_CACHE_DIR", os.path.join(os.path.dirname(__file__), "../build/kernels")
)
os.environ["JAXCONV_RETUNE"] = "1"  # so that every run times and audits its plans
os.environ.setdefault("KERAS_BACKEND", "jax")

import jax
import pytest

from jaxconv._core import native

jax.config.update("jax_num_cpu_devices", 8)
gc.set_threshold(200_000)  # Tracing makes many objects, and JAX's caches keep them.
pytest.register_assert_rewrite("helpers")


class RegisteredPytrees:
    def __contains__(self, kind):
        return jax.tree_util.is_tree_node(kind)


# flax.nnx 0.12.12 imports this name, which JAX 0.12.2 has dropped.
vars(jax._src.tree_util).setdefault("_registry", RegisteredPytrees())


def pytest_addoption(parser):
    parser.addoption("--require-gpu", action="store_true", help="fail if JAX finds no GPU")
    parser.addoption(
        "--long",
        choices=("none", "some", "all"),
        default="none",
        help="some: the slow tests too; all: also the other half of each long sweep",
    )
    parser.addoption("--sweep", type=int, default=30, help="a sweep of more cases is long")


def pytest_collection_modifyitems(config, items):
    if config.getoption("--long") == "all":
        return
    cases, most = collections.Counter(item.function for item in items), config.getoption("--sweep")
    # Every stored program runs, however many there are.
    in_sweeps = [i for i in items if cases[i.function] > most and "by_a_release" not in i.name]
    left_out = {item for item in in_sweeps if zlib.crc32(item.name.encode()) % 2}
    if config.getoption("--long") == "none":
        left_out |= {item for item in items if item.get_closest_marker("slow")}
    config.hook.pytest_deselected(items=list(left_out))
    items[:] = [item for item in items if item not in left_out]


def pytest_configure(config):
    if config.getoption("--require-gpu") and jax.default_backend() != "gpu":
        raise pytest.UsageError("--require-gpu: JAX found no GPU")


def pytest_runtest_setup(item):
    # On the CPU, compiling is most of a test's time.
    is_optimised = jax.default_backend() == "gpu" or item.get_closest_marker("optimised")
    jax.config.update("jax_disable_most_optimizations", not is_optimised)
    if item.get_closest_marker("gpu") and jax.default_backend() != "gpu":
        pytest.skip("needs a GPU")
    if item.get_closest_marker("cuda_build") and not native.module.built_with_cuda:
        pytest.skip("needs a build with CUDA")
