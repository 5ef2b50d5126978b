"""The engine that is compiled for each layer, over the geometries that others refuse."""

import dataclasses

import pytest
from cases import Conv, check_instances
from support import forced

CASES = {
    "groups-of-3": Conv((3, 19, 21, 12), (3, 3, 3, 12)),
    "groups-of-20-to-40": Conv((2, 17, 18, 80), (4, 4, 20, 160), stride=2),
    "groups-of-6-3d": Conv((2, 7, 8, 9, 48), (3, 3, 3, 6, 96), stride=2),
    "groups-of-4-long": Conv((3, 700, 64), (41, 4, 256), stride=4),
    "stride-3": Conv((5, 11, 11, 100), (3, 3, 20, 200), stride=3),
    "stride-and-dilation": Conv((2, 20, 23, 10), (3, 2, 5, 14), stride=(2, 3), rhs_dilation=(3, 2)),
    "dilated-past-the-map": Conv((2, 8, 8, 136), (9, 9, 68, 58), rhs_dilation=3),
    "dilated-3d": Conv((2, 10, 9, 11, 12), (3, 3, 3, 6, 24), rhs_dilation=3),
    "transposed-groups": Conv(
        (2, 7, 9, 24), (8, 8, 12, 10), lhs_dilation=4, padding=((5, 5), (7, 2))
    ),
    "padding-past-the-window": Conv((2, 6, 5, 4), (2, 2, 2, 6), padding=((4, 0), (3, 3))),
    "many-slices": Conv((2, 40, 1030), (3, 515, 38)),
    "image-filter": Conv((2, 50, 90, 1), (30, 30, 1, 1), padding="VALID"),
    "video": Conv((2, 5, 20, 37, 3), (2, 3, 3, 3, 3), padding="VALID"),
    "long-filter": Conv((2, 3000, 1), (1025, 1, 2)),
}


def case_of(name, dtype="bfloat16", **changes):
    return dataclasses.replace(CASES[name], **{"dtype": dtype, "precision": None} | changes)


@pytest.mark.gpu
@pytest.mark.parametrize(("rank", "dtype"), list(enumerate(["bfloat16", "float32", "float16"])))
@pytest.mark.parametrize("name", CASES)
def test_geometries(name, rank, dtype):
    with forced("tailored", rank, passes=3):
        case_of(name, dtype).check()


@pytest.mark.gpu
@pytest.mark.parametrize("name", ["groups-of-3", "groups-of-4-long", "image-filter", "many-slices"])
def test_true_float32(name):
    with forced("tailored", passes=3):
        case_of(name, "float32", precision="highest").check()


@pytest.mark.gpu
@pytest.mark.parametrize("activation", [None, "relu", "gelu"])
@pytest.mark.parametrize("name", ["groups-of-3", "transposed-groups", "many-slices"])
def test_epilogues(name, activation):
    residual = activation == "relu" and CASES[name].lhs_dilation == 1
    with forced("tailored", passes=3):
        case_of(name, bias="float32", activation=activation, residual=residual).check()


@pytest.mark.gpu
@pytest.mark.parametrize("shared", [True, False], ids=["per-example", "ensemble"])
@pytest.mark.parametrize("name", ["groups-of-3", "stride-3", "dilated-3d"])
def test_parameter_instances(name, shared):
    with forced("tailored", passes=3):
        check_instances(case_of(name), shared)
