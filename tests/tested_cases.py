"""The recipe behind each scheme of `lowbit.readers`, whose entries are the cases of the readers' tests."""

import pytest

import lowbit
from lowbit import readers

PRUNED = {"prune": {"method": "magnitude"}}
CALIBRATION = {"token": None, "tensor": {"samples": 4, "length": 32}}
RECIPES = {
    readers.INT2: {"quantize": {"bits": 2, "group_size": 32}},
    readers.INT3_ZEROS: {"quantize": {"bits": 3, "symmetric": False}},
    readers.INT4: "rtn4",
    readers.INT4_ZEROS: "rtn4-hq",
    readers.INT8: "rtn8",
    readers.W8A8_INT8: "w8a8-int8",
    readers.W8A8_FP8: "w8a8-fp8",
    readers.NVFP4: "nvfp4",
    readers.MXFP4: "mxfp4",
    readers.OWN_MXFP4: "mxfp4",
    readers.TERNARY: {"quantize": {"method": "ternary"}},
    readers.TERNARY_VLLM: "ternary-vllm",
    readers.BITBLAS: "ternary-bitblas",
    readers.SPARSE: PRUNED,
}
for (kind, weights, inputs), scheme in readers.SPARSE_W8A8.items():
    settings = {"type": {"fp": "fp8"}.get(kind, kind), "bits": 8, "group_size": weights, "activations": inputs}
    RECIPES[scheme] = PRUNED | {"quantize": settings, "calibration": CALIBRATION[inputs]}


def each(table, reader):
    return pytest.mark.parametrize(("family", "scheme"), readers.entries(table, reader))


def assert_is_the_entry(folder, reader, scheme, loads=True):
    report = lowbit.inspect(folder)
    verdict = next(verdict for verdict in report.readers if verdict.name == reader)
    assert (verdict.loads, verdict.evidence) == (loads, "tested")
    assert [readers.scheme_name(use.format, use.scheme) for use in report.schemes] == [scheme]
