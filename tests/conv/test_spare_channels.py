"""A wide layer whose channels are not whole vectors gets some zeros behind them."""

import dataclasses

import pytest
from helpers.cases import Conv
from helpers.support import engines_for_cuda

from jaxconv._conv.problem import ConvProblem


@pytest.mark.parametrize(
    "case",
    [
        Conv((2, 9, 8, 21), (3, 2, 21, 18), bias="float32", activation="silu", residual=True),
        Conv((2, 30, 34), (5, 17, 38), stride=3, dtype="bfloat16", bias="bfloat16"),
        Conv((2, 7, 19), (4, 19, 22), lhs_dilation=2, padding=((2, 2),), bias="float32"),
    ],
    ids=["epilogue", "groups", "transposed"],
)
def test_values(case, monkeypatch):
    form, widened = ConvProblem.form, []

    def with_spare_channels(problem, *call):
        g = problem.geometry
        inputs, outputs = (-n // g.groups % 8 for n in (g.in_channels, g.out_channels))
        widened.append(not inputs + outputs)
        changes = {"rewrite": "spare channels", "spare_channels": inputs, "spare_outputs": outputs}
        return form(problem, *call)._replace(**changes if inputs + outputs else {})

    monkeypatch.setattr(ConvProblem, "form", with_spare_channels)
    case.check()
    assert any(widened)


@pytest.mark.host
@pytest.mark.cuda_build
def test_only_where_the_products_outweigh_the_copies():
    heavy = Conv((8, 33, 400, 128), (5, 4, 128, 257), precision=None)
    assert all("wgmma" in engines for engines in engines_for_cuda(heavy))
    light = dataclasses.replace(heavy, x=(8, 33, 400, 19), w=(1, 1, 19, 21))
    assert all("wgmma" not in engines for engines in engines_for_cuda(light))
