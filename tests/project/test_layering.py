"""Includes and imports run one way: a file may use its own part, and those listed before it."""

import pathlib
import re

import pytest

ROOT = pathlib.Path(__file__).parents[2]
pytestmark = pytest.mark.host

# Parts in one string know nothing of each other.
CXX = ["device", "runtime", "conv norm", "pool", "testing", "ffi"]
PYTHON = [
    *(
        "_arrays",
        "_sharding",
        "_stages",
        "_core",
        "_conv _norm",
        "_pool _neighbours",
        "checkpoint_policies",
    ),
    *(
        "_layers",
        "_graph",
        "_explain",
        "_compare",
        "__init__",
        "linen nnx equinox _info _bench",
        "__main__",
    ),
]


def uses(folder, suffixes, pattern):
    """Each is a file, its part, and a match in it."""
    for path in sorted((ROOT / folder).rglob("*")):
        if path.suffix in suffixes:
            part = pathlib.Path(path.relative_to(ROOT / folder).parts[0]).stem
            for found in re.findall(pattern, path.read_text(), re.MULTILINE):
                yield path.relative_to(ROOT).as_posix(), part, found


def includes(pattern):
    return uses("csrc", (".h", ".cc", ".cu", ".cuh"), f"^#include {pattern}")


def assert_one_way(order, found):
    rank = {part: i for i, parts in enumerate(order) for part in parts.split()}
    assert found
    assert not [
        (file, used) for file, own, used in found if used != own and rank[used] >= rank[own]
    ]


def test_includes():
    assert_one_way(CXX, list(includes(r'"(?!xla/)(\w+)/')))


def test_imports():
    found = uses("jaxconv", (".py",), r"^\s*from jaxconv(?:\.| import )(\w+)")
    assert_one_way(PYTHON, list(found))


def test_only_ffi_knows_xla_and_python():
    assert {part for _, part, _ in includes(r'["<](xla|nanobind)/')} == {"ffi"}


def test_only_the_module_knows_the_test_hooks():
    users = {file for file, part, _ in includes('"testing/') if part != "testing"}
    assert users == {"csrc/ffi/module.cc"}


def test_no_test_module_is_imported():
    assert not list(uses("tests", (".py",), r"^\s*(?:from|import) test_"))


def test_no_switch_has_a_default():
    """So that the compiler names each one that lacks a new member."""
    assert not list(uses("csrc", (".h", ".cc", ".cu", ".cuh"), r"^\s*default:"))


def test_the_package_leaves_jaxs_internals_alone():
    assert not list(uses("jaxconv", (".py",), r"jax\._src"))
