"""The recipe behind each scheme of `lowbit.targets.tested`, whose entries are the cases of the readers' tests."""

import pytest

import lowbit
from lowbit.targets import tested

PRUNED = {"prune": {"method": "magnitude"}}
CALIBRATION = {"token": None, "tensor": {"samples": 4, "length": 32}}
RECIPES = {
    tested.INT2: {"quantize": {"bits": 2, "group_size": 32}},
    tested.INT3_ZEROS: {"quantize": {"bits": 3, "symmetric": False}},
    tested.INT4: "rtn4",
    tested.INT4_ZEROS: "rtn4-hq",
    tested.INT8: "rtn8",
    tested.W8A8_INT8: "w8a8-int8",
    tested.W8A8_FP8: "w8a8-fp8",
    tested.NVFP4: "nvfp4",
    tested.MXFP4: "mxfp4",
    tested.OWN_MXFP4: "mxfp4",
    tested.TERNARY: {"quantize": {"method": "ternary"}},
    tested.TERNARY_VLLM: "ternary-vllm",
    tested.BITBLAS: "ternary-bitblas",
    tested.SPARSE: PRUNED,
}
for (kind, weights, inputs), scheme in tested.SPARSE_W8A8.items():
    settings = {"type": {"fp": "fp8"}.get(kind, kind), "bits": 8, "group_size": weights, "activations": inputs}
    RECIPES[scheme] = PRUNED | {"quantize": settings, "calibration": CALIBRATION[inputs]}


def each(table, reader):
    return pytest.mark.parametrize(("family", "scheme"), tested.entries(table, reader))


def assert_is_the_entry(folder, reader, scheme, loads=True):
    report = lowbit.inspect(folder)
    verdict = next(verdict for verdict in report.readers if verdict.name == reader)
    assert (verdict.loads, verdict.evidence) == (loads, "tested")
    assert [tested.scheme_name(use.format, use.scheme) for use in report.schemes] == [scheme]
