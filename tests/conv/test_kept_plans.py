"""What one process has tuned, the next finds on disk."""

import json
import shutil
import subprocess
import sys

import pytest
from helpers.support import child_environment

pytestmark = pytest.mark.gpu

# Six passes: cuDNN's, fused and with an audit, and those of our own engines.
_PROGRAM = """
import json, os
from helpers.cases import Conv
from jaxconv._core import native

native.module.force_plans(os.getenv("FORCED", ""), 0)
for case in (
    Conv((8, 24, 24, 128), (3, 3, 128, 128), dtype="bfloat16", bias="bfloat16", activation="relu"),
    Conv((16, 96, 96, 24), (3, 3, 24, 24), dtype="bfloat16"),
):
    case.check(with_plain=False)
print(json.dumps([(plan, bool(timed)) for _, plan, timed, _ in native.module.conv_plans(0)]))
"""


def start(folder, **variables):
    ours = {"JAX_PLATFORMS": "cuda,cpu", "JAXCONV_CACHE_DIR": str(folder), "JAXCONV_RETUNE": "0"}
    environment = child_environment(**ours | variables)
    command = [sys.executable, "-c", _PROGRAM]
    return subprocess.Popen(command, env=environment, stdout=subprocess.PIPE)


def choices(process):
    """The plans' names, and how many of them were timed."""
    output, _ = process.communicate()
    assert process.returncode == 0
    names, timed = zip(*json.loads(output), strict=True)
    return sorted(names), sum(timed)


def files(folder):
    return {path.name: path.stat().st_mtime_ns for path in folder.iterdir()}


def test_a_second_process_times_only_what_it_cannot_trust(tmp_path):
    folder = tmp_path / "kept"
    writers, forcing = [start(folder), start(folder)], start(tmp_path / "forced", FORCED="cudnn")
    assert sum(choices(writer)[1] for writer in writers) >= 6
    kept = sorted(path.read_text().splitlines()[-1] for path in folder.glob("*.plan"))
    assert len(kept) == 6
    assert choices(forcing)[1] == len(list((tmp_path / "forced").glob("*.plan"))) < 6

    copies = {name: shutil.copytree(folder, tmp_path / name) for name in ("spoilt", "gpu", "again")}
    damaged, foreign, *_ = sorted(copies["spoilt"].glob("*.plan"))
    damaged.write_bytes(damaged.read_bytes()[:-1])
    foreign.chmod(0o666)
    before = files(folder)
    second, spoilt = start(folder), start(copies["spoilt"])
    other_gpu = start(copies["gpu"], JAXCONV_GPU_CAPABILITY="80")
    again = start(copies["again"], JAXCONV_RETUNE="1")
    assert choices(second) == (kept, 0)
    assert files(folder) == before
    assert [choices(process)[1] for process in (spoilt, other_gpu, again)] == [2, 6, 6]
