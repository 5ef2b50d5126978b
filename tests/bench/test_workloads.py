"""Workload files, as people save and type them."""

import json

import numpy as np
import pytest

from jaxconv.__main__ import main
from jaxconv._bench import workloads

pytestmark = pytest.mark.host

ROW = {
    **{"name": "größe", "family": "dense", "dtype": "float32", "channels": "last", "batch": 2},
    **{"spatial": [8], "features": 8, "groups": 1, "kernel": [3], "stride": [1], "dilation": [1]},
}
NORM = {key: ROW[key] for key in list(ROW)[:7]} | {"family": "layer_norm"}


def without(field):
    return {key: value for key, value in ROW.items() if key != field}


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16", "utf-32"])
def test_encodings_and_line_ends(encoding, tmp_path):
    text = json.dumps([ROW], indent=1, ensure_ascii=False)
    (tmp_path / "clean.json").write_bytes(text.encode())
    (tmp_path / "saved.json").write_bytes(text.replace("\n", "\r\n").encode(encoding))
    assert workloads.load(tmp_path / "saved.json") == workloads.load(tmp_path / "clean.json")


def test_whole_numbers_may_have_a_point(tmp_path):
    (tmp_path / "clean.json").write_text(json.dumps([ROW]))
    (tmp_path / "saved.json").write_text(json.dumps([ROW | {"batch": 2.0, "spatial": [8.0]}]))
    assert repr(workloads.load(tmp_path / "saved.json")) == repr(
        workloads.load(tmp_path / "clean.json")
    )


@pytest.mark.parametrize(
    ("content", "message"),
    [
        ([ROW | {"channels": "NHWC"}], 'row 1 (größe): "channels" must be one of "first", "last"'),
        ([ROW, ROW], 'row 2 (größe): "name" is also that of row 1'),
        ([], "must hold a list of one or more rows, got []"),
        (ROW, "got an object; put [ ] around it"),
        ([3], "row 1: must be an object, got 3"),
        ([without("kernel")], '"kernel" is missing'),
        ([without("groups")], '"groups" is missing'),
        ([NORM | {"groups": 2}], 'a layer_norm has no "groups", got 2'),
        ([NORM | {"channels": "first"}], '"channels" must be "last" for a layer_norm, got "first"'),
        ([without("name")], 'row 1: "name" is missing'),
        ([ROW | {"family": "depthwize"}], '"family" must be one of'),
        ([ROW | {"strides": [2]}], 'unknown field "strides"'),
        ([ROW | {"batch": "2"}], '"batch" must be a positive integer, got "2"'),
        ([ROW | {"bias": "false"}], '"bias" must be one of true, false, got "false"'),
        ([ROW | {"groups": 3}], '"groups" must divide the 8 and 8 features, got 3'),
        ([ROW | {"kernel": [3, 3]}], '"kernel" must have 1 sizes, got [3, 3]'),
        ('[{"name": "a", "batch": 1, "batch": 2}]', "\"batch\" is given twice in the row 'a'"),
        ([ROW | {"batch": float("nan")}], '"batch" must be a positive integer, got NaN'),
        ([ROW | {"batch": 2.5}], '"batch" must be a positive integer, got 2.5'),
        ('[{"name": "a"},]', "is not valid JSON"),
        ([ROW | {"dtype": "float16", "far_apart": True}], '"float32", got "float16"'),
    ],
)
def test_a_mistake_names_the_file_the_row_and_the_field(content, message, tmp_path, capsys):
    path = tmp_path / "rows.json"
    path.write_text(content if isinstance(content, str) else json.dumps(content))
    assert main(["bench", "--workloads", str(path)]) == 2
    error = capsys.readouterr().err
    assert str(path) in error and message in error


@pytest.mark.parametrize(("channels", "others"), [("last", (0, 1)), ("first", (0, 2))])
def test_far_apart_data_has_one_large_channel(channels, others, tmp_path):
    path = tmp_path / "rows.json"
    path.write_text(json.dumps([ROW | {"channels": channels, "far_apart": True}]))
    (row,) = workloads.load(path)
    for _ in range(2):  # The second array must not be scaled twice.
        first, *rest = np.abs(row.data(row.x_shape)).max(others)
        assert 2**36 < first < 2**44 and max(rest) < 8
