import json

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from safetensors.torch import load_file, save, save_file

from lowbit import InputError
from lowbit.checkpoint import data
from lowbit.checkpoint.header import Spec, read_header
from lowbit.checkpoint.shards import lay_out

specs = st.builds(
    Spec,
    st.sampled_from([torch.bfloat16, torch.float32, torch.int64, torch.uint8, torch.float8_e4m3fn]),
    st.lists(st.integers(0, 5), max_size=3).map(tuple),
)
named_specs = st.dictionaries(st.text("ab.é", min_size=1, max_size=4), specs, min_size=1, max_size=6)


def filled(spec):
    return torch.arange(spec.size).view(spec.shape).to(spec.dtype)


def assert_same(found, expected):
    assert found.keys() == expected.keys()
    for name, tensor in expected.items():
        assert found[name].dtype == tensor.dtype and torch.equal(found[name].float(), tensor.float())


@given(named_specs, st.integers(1, 400))
def test_safetensors_reads_what_we_write(tmp_path_factory, specs, largest):
    folder, found = tmp_path_factory.mktemp("shards"), {}
    for shard in lay_out(({name: spec} for name, spec in specs.items()), largest):
        shard.create(folder)
        for location in shard.locations(folder).values():
            data.write(location, filled(location.spec))
        shard.seal(folder)
        found |= load_file(folder / shard.name)
        assert len(shard.specs) == 1 or sum(spec.nbytes for spec in shard.specs.values()) <= largest
    assert_same(found, {name: filled(spec) for name, spec in specs.items()})


@given(named_specs)
def test_we_read_what_safetensors_writes(tmp_path_factory, specs):
    path, tensors = tmp_path_factory.mktemp("shard") / "a", {name: filled(spec) for name, spec in specs.items()}
    save_file(tensors, path)
    assert_same({name: data.read(location) for name, location in read_header(path).items()}, tensors)


WHOLE = save({"a": torch.ones(3, 4), "b": torch.ones(2)})


@given(st.integers(0, len(WHOLE) - 1))
def test_a_file_cut_anywhere_is_refused(tmp_path_factory, length):
    path = tmp_path_factory.mktemp("cut") / "a"
    path.write_bytes(WHOLE[:length])
    with pytest.raises(InputError, match="truncated"):
        read_header(path)


def framed(header):
    text = header if isinstance(header, bytes) else json.dumps(header).encode()
    return len(text).to_bytes(8, "little") + text + bytes(8)


ENTRY = {"dtype": "F32", "shape": [2], "data_offsets": [0, 8]}


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (b"version https://git-lfs.github.com/spec/v1\n", "git lfs pull"),
        (b"<!DOCTYPE html>", "no safetensors file"),
        (framed(b"{nope"), "not valid JSON"),
        pytest.param(framed(b"[" * 100_000), "nests deeper", id="deep"),
        (framed({"a": ENTRY | {"shape": [3]}}), "shape and offsets of a"),
        (framed({"a": ENTRY | {"shape": [-1, -2]}}), "shape and offsets of a"),
        (framed({"a": ENTRY | {"dtype": "F4"}}), "the type F4"),
        (framed({"a": ENTRY, "b": ENTRY}), "does not start where"),
        (framed({"a": ENTRY}) + b"more", "damaged"),
    ],
)
def test_a_damaged_header_is_named(tmp_path, content, message):
    (tmp_path / "shard").write_bytes(content)
    with pytest.raises(InputError, match=message):
        read_header(tmp_path / "shard")
