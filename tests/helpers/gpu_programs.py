"""What XLA makes of a function for a GPU. Without one, JAX's CUDA plugin compiles for an H100."""

import importlib.util

import jax
from jax.experimental import topologies

from helpers.support import ON_GPU
from jaxconv._core.notes import Inquiry, explaining

HAS_COMPILER = ON_GPU or importlib.util.find_spec("jax_cuda13_plugin") is not None
_H100 = """
platform_name: "CUDA"
device_description_str: "NVIDIA H100 80GB HBM3"
runtime_version { major: 13 }
dnn_version_info { major: 9 minor: 19 }
gpu_device_info {
  cuda_compute_capability { major: 9 }
  core_count: 132 fpus_per_core: 128 clock_rate_ghz: 1.98
  threads_per_warp: 32 threads_per_block_limit: 1024 threads_per_core_limit: 2048
  block_dim_limit_x: 2147483647 block_dim_limit_y: 65535 block_dim_limit_z: 65535
  registers_per_block_limit: 65536 registers_per_core_limit: 65536
  shared_memory_per_block: 49152 shared_memory_per_block_optin: 232448
  shared_memory_per_core: 233472 l2_cache_size: 52428800
  device_memory_size: 84929347584 memory_bandwidth: 3352320000000
}
"""


def _device():
    if ON_GPU:
        return jax.devices()[0]
    return topologies.get_topology_desc("", "cuda", target_config=_H100, topology="1x1x1").devices[
        0
    ]


def compiled_for_gpu(jitted, *arguments):
    sharding = jax.sharding.SingleDeviceSharding(_device())
    placed = lambda array: jax.ShapeDtypeStruct(array.shape, array.dtype, sharding=sharding)
    with explaining(Inquiry("cuda")):
        lowered = jitted.lower(*jax.tree.map(placed, arguments))
    return lowered.compile({"xla_gpu_autotune_level": 0, "xla_gpu_enable_triton_gemm": False})
