"""What ptxas makes of the wgmma kernels."""

import importlib.metadata
import re
import subprocess

import pytest
from helpers.cases import Conv
from helpers.support import plans_for_cuda

import jaxconv
from jaxconv._core import native

pytestmark = [pytest.mark.host, pytest.mark.cuda_build]


def machine_code(source, folder):
    (tool,) = (f for f in importlib.metadata.files("nvidia-cuda-nvdisasm") if f.name == "nvdisasm")
    (cubin := folder / "kernel.cubin").write_bytes(native.module.compile_kernel(source, 90))
    return subprocess.check_output([tool.locate(), cubin], text=True)


@pytest.mark.parametrize(
    ("dtype", "fp8"), [("bfloat16", False), ("float32", False), ("bfloat16", True)]
)
@pytest.mark.parametrize("positions", [(64, 64), (4, 32, 32)], ids=["one view", "several"])
def test_products_overlap(positions, dtype, fp8, tmp_path):
    """If ptxas finds the sums written among the products, it quietly waits for each in turn."""
    kernel = (*[3] * len(positions), 256, 256)
    with jaxconv.options(implementation="native", fp8=fp8):
        plans = plans_for_cuda(
            Conv((8, *positions, 256), kernel, dtype=dtype, precision=None), True
        )
    sources = {s[0]: s for plan in plans for s in reversed(plan.kernels) if "wgmma" in s[0]}
    assert len(sources) == 2
    for source in sources.values():
        products = re.findall(r"[HQ]GMMA.*", machine_code(source, tmp_path))
        assert any("gsb0" not in product for product in products), source[0]
