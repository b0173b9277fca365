"""What stays dense of a float32 source is stored in 16 bits, and stock transformers still computes in float32."""

import pytest
import torch

import lowbit
import tiny

TABLE = "model.embed_tokens.weight"


@pytest.fixture
def wide(tmp_path):
    return tiny.save(tmp_path / "source", "mixtral", dtype=torch.float32, num_local_experts=4)


def narrow(folder):
    return {name: tensor.dtype for name, tensor in tiny.tensors(folder).items() if tensor.dtype.itemsize == 2}


@pytest.mark.parametrize(("stated", "dtype"), [({}, torch.bfloat16), ({"dtype": "float16"}, torch.float16)])
def test_tables_are_narrowed_and_routers_and_norms_are_not(wide, tmp_path, out, stated, dtype):
    tiny.edit_json(wide / "config.json", lambda config: config.pop("dtype"))
    recipe = {"equalize": True, "quantize": {"bits": 8}}
    planned = lowbit.compress(wide, recipe | stated, out, dry_run=True)
    assert lowbit.compress(wide, recipe | stated, out).bytes == planned.bytes
    assert narrow(out) == {TABLE: dtype, "lm_head.weight": dtype} and lowbit.verify(out, source=wide).ok
    lowbit.compress(wide, recipe | {"dtype": "float32"}, kept := tmp_path / "kept")
    model = tiny.load(out)
    assert not narrow(kept) and model.get_input_embeddings().weight.dtype == torch.float32
    assert tiny.distance(tiny.logits(model), tiny.logits(tiny.load(kept))) < 0.01
    tiny.edit_tensors(wide, lambda tensors: tensors[TABLE].mul_(1.1))
    assert not lowbit.verify(out, source=wide).ok


def test_a_float32_head_of_a_16_bit_model_is_kept(source, out):
    tiny.edit_tensors(source, lambda tensors: tensors.update({"lm_head.weight": tensors["lm_head.weight"].float()}))
    lowbit.compress(source, "rtn4", out)
    assert "lm_head.weight" not in narrow(out)


def test_what_a_type_cannot_hold_is_refused(wide, out):
    tiny.edit_tensors(wide, lambda tensors: tensors[TABLE][5].fill_(1e5))
    with pytest.raises(lowbit.InputError, match=f"{TABLE} is too large.*dtype: float32"):
        lowbit.compress(wide, {"quantize": {}, "dtype": "float16"}, out)
    with pytest.raises(lowbit.InputError, match="Remove 'dtype'"):
        lowbit.compress(wide, {"quantize": {}, "dtype": "float16", "format": "mlx"}, out)
    assert lowbit.compress(wide, "rtn4", out).ok
