"""Finds the system's nvcc, if it is new enough. As a script, it prints the path for CMake."""

import re
import shutil
import subprocess
import sys

OLDEST = (12, 5)


def system_nvcc() -> str:
    """Empty if there is none, and the build takes the one from NVIDIA's wheels."""
    for path in dict.fromkeys(
        filter(None, map(shutil.which, ("nvcc", "/usr/local/cuda/bin/nvcc")))
    ):
        banner = subprocess.run([path, "--version"], capture_output=True, text=True).stdout
        release = re.search(r"release (\d+)\.(\d+)", banner)
        if release and tuple(map(int, release.groups())) >= OLDEST:
            return path
        print(
            f"jaxconv passes over {path}: it is {release[0] if release else 'of no known release'},"
            f" and the kernels need {OLDEST[0]}.{OLDEST[1]} or newer.",
            file=sys.stderr,
        )
    return ""


if __name__ == "__main__":
    print(system_nvcc())
