"""A reader loads a checkpoint only if it loads every layer of it."""

import lowbit
import tiny


def verdicts(folder):
    return {reader.name: reader.loads for reader in lowbit.inspect(folder).readers}


def test_sparse_layers_beside_a_width_that_the_old_readers_lack(llama, out):
    overrides = [{"match": "*.mlp.*", "quantize": {"bits": 3}}]
    lowbit.compress(llama, {"prune": {"method": "magnitude"}, "overrides": overrides}, out, verify=False)
    assert verdicts(out) == {"transformers": False, "vLLM": False}


def test_our_format_beside_another_tools(llama, out):
    overrides = [{"match": "*.mlp.*", "quantize": {"type": "fp8"}}]
    lowbit.compress(llama, {"quantize": {}, "overrides": overrides}, out)
    (out / "lowbit.json").unlink()
    blocks = {"strategy": "block", "block_structure": [1, 192]}
    tiny.edit_json(
        out / "config.json", lambda c: c["quantization_config"]["config_groups"]["group_1"]["weights"].update(blocks)
    )
    (reader,) = lowbit.inspect(out).readers
    assert reader.name == "transformers" and "not tried" in reader.note
