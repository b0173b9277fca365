"""`load`, `generate` and `bench`, judged by stock transformers on the decompressed model."""

from unittest.mock import Mock

import pytest
import torch
import transformers

import any_family
import lowbit
import tiny
from lowbit.models.families import FAMILIES, Family
from lowbit.runtime.decoding import GraphDecoder, PlainDecoder, check_length, decoder_for, has_static_cache
from lowbit.runtime.fused import FusedSteps, can_fuse
from lowbit_kernels import PackedLinear, persistent

STACK = {"prune": {"method": "magnitude"}, "calibration": {"samples": 8, "length": 32}}
RECIPES = {
    **{name: name for name in ("rtn4", "rtn8", "w8a8-int8", "w8a8-fp8", "sparse24-magnitude")},
    **{name: name for name in ("ternary", "ternary-vllm", "ternary-bitblas")},
    "int3": {"quantize": {"bits": 3, "symmetric": False}},
    "sparse-fp8": STACK | {"quantize": {"type": "fp8", "activations": "tensor"}},
    "sparse-int8": STACK | {"quantize": {"activations": "token"}},
}
IDS = tiny.random_ids(60).view(3, 20)
PADDED = (torch.arange(20) >= torch.tensor([[0], [7], [19]])).long()


def compressed(source, recipe, folder):
    lowbit.compress(source, recipe, folder / "packed", verify=False)
    lowbit.decompress(folder / "packed", folder / "dense")
    return folder / "packed", folder / "dense"


def decode(decoder, mask, steps=12):
    tokens, device = [], decoder.model.device
    decoder.run(IDS[: len(mask)].to(device), mask.to(device), steps, lambda step: bool(tokens.append(step.cpu())))
    return torch.stack(tokens, 1)


@torch.no_grad()
def assert_greedy(tokens, mask, reference, slack):
    """Each token is the reference's best, or within a near-tie of it."""
    mask = torch.cat([mask, torch.ones_like(tokens)], 1)
    positions = (mask.cumsum(1) - 1).clamp(min=0)
    ids = torch.cat([IDS[: len(mask)], tokens], 1)
    logits = reference(ids, attention_mask=mask, position_ids=positions).logits[:, 19:-1].float()
    assert (logits.amax(2) - logits.gather(2, tokens[..., None])[..., 0]).max() <= slack * logits.std()
    return logits


@pytest.mark.parametrize("recipe", RECIPES)
def test_every_format_loads_packed_and_decodes_on_both_paths(talker, tmp_path, recipe, device):
    packed, dense = compressed(talker, RECIPES[recipe], tmp_path)
    model, reference = lowbit.load(packed, device=device), tiny.load(dense, dtype=torch.float32)
    assert type(model) is type(reference) and sum(isinstance(m, PackedLinear) for m in model.modules()) == 14
    bound = 0.15 if "fp8" in recipe else 0.05  # the reference does not round activations
    with torch.no_grad():
        assert tiny.distance(model(IDS.to(device)).logits.cpu(), reference(IDS).logits) < bound
    assert_greedy(decode(PlainDecoder(model), PADDED), PADDED, reference, 4 * bound)
    decoder = GraphDecoder(model, 3, 32)
    assert isinstance(model.model.layers[0].qkv.layer, PackedLinear)
    expected = assert_greedy(decode(decoder, PADDED), PADDED, reference, 4 * bound)
    assert tiny.distance(decoder.logits.cpu(), expected[:, -1]) < bound


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
@pytest.mark.parametrize("kind", [kind for kind, family in FAMILIES.items() if family.block])
def test_the_fused_modules_compute_what_each_family_does(tmp_path, kind, dtype, device):
    settings = tiny.FAMILIES.get(kind, {}) | {"initializer_range": 0.1, "tie_word_embeddings": True}
    if dtype == torch.bfloat16 and kind in ("mixtral", "qwen3_moe"):  # its rounding would change some choices
        settings["num_experts_per_tok"] = 4
    source = tiny.save(tmp_path / "source", kind, dtype=dtype, **settings)
    packed, dense = compressed(source, "rtn8", tmp_path)
    reference = tiny.load(dense, dtype=torch.float32)
    for folder in (packed, dense):
        decoder = GraphDecoder(lowbit.load(folder, device=device), 3, 32)
        for mask in (PADDED, torch.ones_like(PADDED)):
            assert isinstance(decoder.steps, FusedSteps)
            runs = [decode(decoder, mask) for _ in range(3)]  # plainly, while recording, and replayed
            assert torch.equal(runs[0], runs[1]) and torch.equal(runs[0], runs[2])
            expected = assert_greedy(runs[2], mask, reference, 0.15)
            assert tiny.distance(decoder.logits.cpu(), expected[:, -1]) < 0.04


@pytest.mark.parametrize(
    ("kind", "recipe", "in_one_launch"),
    [
        ("bitnet", "ternary", True),
        ("qwen2", "ternary", True),
        ("llama", {"quantize": {"group_size": 32}}, True),
        ("qwen3", {"quantize": {"group_size": 32, "symmetric": False}}, True),
        ("gemma3_text", "ternary", False),
        ("llama", "nvfp4", False),
    ],
)
def test_one_sequence_decodes(tmp_path, kind, recipe, in_one_launch, device, monkeypatch):
    source = tiny.save(tmp_path / "source", kind, **tiny.FAMILIES.get(kind, {}) | {"initializer_range": 0.1})
    packed, dense = compressed(source, recipe, tmp_path)
    monkeypatch.setattr(persistent, "decode", spy := Mock(wraps=persistent.decode))
    decoder, mask = GraphDecoder(lowbit.load(packed, device=device), 1, 32), PADDED[1:2]
    runs = [decode(decoder, mask) for _ in range(3)]
    assert torch.equal(runs[0], runs[1]) and torch.equal(runs[0], runs[2])
    expected = assert_greedy(runs[2], mask, tiny.load(dense, dtype=torch.float32), 0.2)
    assert tiny.distance(decoder.logits.cpu(), expected[:, -1]) < 0.05
    assert spy.called == (in_one_launch and (device == "cpu" or torch.cuda.get_device_capability() == (9, 0)))


def test_a_context_of_minus_one_is_no_limit():
    check_length(Mock(config=transformers.XLNetConfig()), 4000, 4000)
    with pytest.raises(lowbit.InputError, match="context of 2,048"):
        check_length(Mock(config=transformers.LlamaConfig()), 4000, 4000)


@pytest.mark.parametrize("kind", [kind for kind in tiny.FAMILIES if not FAMILIES.get(kind, Family()).block])
def test_other_families_decode_on_their_own_code(tmp_path, kind, device):
    packed, dense = compressed(tiny.save_family(tmp_path / "source", kind), "rtn4", tmp_path)
    model = lowbit.load(packed, device=device)
    with torch.no_grad():
        found = model(input_ids=tiny.IDS.to(device))[0].cpu()
    assert tiny.distance(found, tiny.logits(tiny.load(dense, tiny.auto_class(kind)))) < 0.04
    if kind != "bert":
        assert has_static_cache(model) and not can_fuse(model)
        decoder, reference = GraphDecoder(model, 3, 32), tiny.load(dense, tiny.auto_class(kind), dtype=torch.float32)
        for mask in (PADDED, torch.ones_like(PADDED)):
            expected = assert_greedy(decode(decoder, mask), mask, reference, 0.15)
            assert tiny.distance(decoder.logits.cpu(), expected[:, -1]) < 0.04
        assert decoder.name == "graph"


def test_a_head_of_an_odd_size_is_padded_once_and_stays_tied(tmp_path, device):
    source = tiny.save(tmp_path, vocab_size=99, tie_word_embeddings=True, initializer_range=0.1)
    model, reference = lowbit.load(source, device=device), tiny.load(source, dtype=torch.float32)
    for decoder in (GraphDecoder(model, 3, 32), GraphDecoder(model, 3, 32)):
        expected = assert_greedy(decode(decoder, PADDED), PADDED, reference, 0.15)
        assert tiny.distance(decoder.logits.cpu(), expected[:, -1]) < 0.04
        assert decoder.steps.head.padded.data_ptr() == model.get_input_embeddings().weight.data_ptr()


def test_gemma_3_with_its_vision_tower_decodes_text_fused(tmp_path, device):
    model = lowbit.load(any_family.save(tmp_path, "gemma3", sliding_window=8), device=device)
    decoder, reference = GraphDecoder(model, 3, 32), any_family.stock("gemma3", tmp_path, dtype=torch.float32)
    expected = assert_greedy(decode(decoder, PADDED), PADDED, reference, 0.15)
    assert isinstance(decoder.steps, FusedSteps) and tiny.distance(decoder.logits.cpu(), expected[:, -1]) < 0.04


@pytest.mark.gpu
def test_a_step_that_waits_for_the_gpu_is_not_recorded(tmp_path):
    rope = {"rope_type": "dynamic", "factor": 2.0, "rope_theta": 1e4}
    source = tiny.save(tmp_path, initializer_range=0.1, rope_parameters=rope)
    decoder = decoder_for(lowbit.load(source), 3, 32)
    assert_greedy(decode(decoder, PADDED), PADDED, tiny.load(source, dtype=torch.float32), 0.15)
    assert decoder.name == "plain"


def test_the_weights_take_the_checkpoints_memory_and_cannot_be_saved(tmp_path, out):
    report = lowbit.compress(tiny.save(tmp_path / "source", hidden_size=256, intermediate_size=512), "rtn4", out)
    model = lowbit.load(out, device="cpu")
    assert sum(tensor.nbytes for tensor in model.state_dict().values()) == pytest.approx(report.bytes, rel=0.02)
    with pytest.raises(lowbit.InputError, match="Copy its folder"):
        model.save_pretrained(tmp_path / "saved")


def test_generate_streams_what_it_reports_through_the_chat_template(cli, talker, out, device):
    lowbit.compress(talker, "rtn8", out)
    command = ["generate", out, "--prompt", "w10 w11", "--max-new-tokens", 6, "--device", device]
    report = cli(*command, "--json").json
    assert (report["prompt_tokens"], report["path"]) == (4, "graph" if device == "cuda" else "plain")
    assert (
        cli(*command).out == report["text"] + "\n" and cli(*command, "--no-chat", "--json").json["prompt_tokens"] == 2
    )
    ids = torch.tensor([[3, 10, 11, 4]], device=device)
    expected = lowbit.load(out, device=device).generate(ids, max_new_tokens=6, do_sample=False)[0, 4:]
    assert report["token_ids"][:2] == expected.tolist()[:2]

    tiny.edit_json(out / "generation_config.json", lambda config: config.update(eos_token_id=[report["token_ids"][0]]))
    assert cli(*command, "--json").json["token_ids"] == report["token_ids"][:1]


def test_a_prompt_past_the_context(cli, talker):
    for command in (["generate", talker, "--prompt", "w5 " * 200], ["bench", talker, "--input-len", 200]):
        result = cli(*command)
        assert result.status == 2 and "context of 128" in result.err


def test_bench_needs_a_gpu(cli, talker, no_gpu):
    assert cli("bench", talker, "--input-len", 8).status == 3


@pytest.mark.gpu
def test_bench(cli, talker, out):
    lowbit.compress(talker, "rtn4", out)
    command = ["bench", out, "--batch", 1, "--batch", 4, "--input-len", 16, "--output-len", 4]
    report = cli(*command, "--json").json
    assert [timing["batch"] for timing in report["dense"]["timings"]] == [1, 4]
    assert report["compressed"]["path"] == report["dense"]["path"] == "graph"
    assert "tokens/s" in cli(*command).out


@pytest.mark.gpu
def test_a_model_past_the_gpus_memory(talker, monkeypatch):
    monkeypatch.setattr(torch.cuda, "mem_get_info", lambda device: (1000, 1000))
    with pytest.raises(lowbit.ResourceError, match=r"has 1\.0 kB free"):
        lowbit.load(talker)
