"""The recipe behind each scheme of `lowbit.readers`, whose entries are the cases of the readers' tests."""

import pytest

import lowbit
from lowbit.readers import evidence

PRUNED = {"prune": {"method": "magnitude"}}
CALIBRATION = {"token": None, "tensor": {"samples": 4, "length": 32}}
RECIPES = {
    evidence.INT2: {"quantize": {"bits": 2, "group_size": 32}},
    evidence.INT3_ZEROS: {"quantize": {"bits": 3, "symmetric": False}},
    evidence.INT4: "rtn4",
    evidence.INT4_ZEROS: "rtn4-hq",
    evidence.INT8: "rtn8",
    evidence.W8A8_INT8: "w8a8-int8",
    evidence.W8A8_FP8: "w8a8-fp8",
    evidence.NVFP4: "nvfp4",
    evidence.MXFP4: "mxfp4",
    evidence.OWN_MXFP4: "mxfp4",
    evidence.TERNARY: {"quantize": {"method": "ternary"}},
    evidence.TERNARY_VLLM: "ternary-vllm",
    evidence.BITBLAS: "ternary-bitblas",
    evidence.SPARSE: PRUNED,
}
for (kind, weights, inputs), scheme in evidence.SPARSE_W8A8.items():
    settings = {"type": {"fp": "fp8"}.get(kind, kind), "bits": 8, "group_size": weights, "activations": inputs}
    RECIPES[scheme] = PRUNED | {"quantize": settings, "calibration": CALIBRATION[inputs]}


def each(table, reader):
    return pytest.mark.parametrize(("family", "scheme"), evidence.entries(table, reader))


def assert_is_the_entry(folder, reader, scheme, loads=True):
    report = lowbit.inspect(folder)
    verdict = next(verdict for verdict in report.readers if verdict.name == reader)
    assert (verdict.loads, verdict.evidence) == (loads, "tested")
    assert [evidence.scheme_name(use.format, use.scheme) for use in report.schemes] == [scheme]
