"""Recipes and commands on a GGUF."""

import itertools
import shutil

import gguf
import pytest
import torch
import transformers
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st

import llama_cpp
import lowbit
import tiny
from lowbit.checkpoint import data

SHORT = {"samples": 8, "length": 32}


@pytest.fixture(scope="module")
def written(narrow, tmp_path_factory):
    lowbit.compress(narrow, "gguf-q4", folder := tmp_path_factory.mktemp("written") / "out")
    return folder


@pytest.fixture(scope="module")
def prose(tmp_path_factory):
    (path := tmp_path_factory.mktemp("prose") / "text.txt").write_text("\n".join(llama_cpp.CORPUS[:400]))
    return path


def types(folder):
    return {tensor.name: tensor.tensor_type.name for tensor in gguf.GGUFReader(llama_cpp.gguf_in(folder)).tensors}


def test_the_folder_its_file_and_its_card(narrow, tmp_path, out):
    source = shutil.copytree(narrow, tmp_path / "source")
    (source / "README.md").write_text("---\nlicense: apache-2.0\nlibrary_name: transformers\n---\nA model.")
    report = lowbit.compress(source, "gguf-q4", out)
    assert {"recipe.yaml", "lowbit.json"} <= tiny.contents(out).keys() and not list(out.glob("*.safe*"))
    assert report.bytes == llama_cpp.gguf_in(out).stat().st_size == lowbit.inspect(out).bytes
    found = types(out)
    assert [found[f"{name}.weight"] for name in ("blk.0.attn_q", "blk.0.ffn_down", "token_embd", "output_norm")] == [
        "IQ4_NL",
        "Q4_K",
        "Q8_0",
        "F32",
    ]
    assert "output.weight" not in found and any("IQ4_NL in place of Q4_K" in warning for warning in report.warnings)
    keys = {name: field.contents() for name, field in gguf.GGUFReader(llama_cpp.gguf_in(out)).fields.items()}
    assert keys["tokenizer.chat_template"] == llama_cpp.TEMPLATE and keys["general.license"] == "apache-2.0"
    assert (keys["tokenizer.ggml.pre"], keys["tokenizer.ggml.eos_token_id"]) == ("gpt-2", 2)
    card = (out / "README.md").read_text()
    assert "llama-server -m" in card and "ollama create" in card and "library_name" not in card


def test_the_saved_recipe_gives_the_same_file_on_any_device(narrow, written, out, device):
    lowbit.compress(narrow, written / "recipe.yaml", out, device=device, max_shard_size="20kB")
    assert tiny.contents(out) == tiny.contents(written)


def test_transformers_own_reader_finds_the_same_weights(written):
    pytest.importorskip("accelerate")
    model = transformers.AutoModelForCausalLM.from_pretrained(
        written, gguf_file=llama_cpp.gguf_in(written).name, dtype=torch.float32
    )
    model.requires_grad_(False)
    assert all(
        tiny.distance(x, model.get_parameter(f"{name}.weight")) < 0.004 for name, x in tiny.decoded(written).items()
    )


def test_text_then_distillation_each_give_a_better_model(narrow, written, prose, tmp_path, device):
    recipe = {"equalize": True, "quantize": {"method": "auto", "type": "q4_k"}, "calibration": SHORT | {"samples": 64}}
    lowbit.compress(narrow, recipe, tmp_path / "gptq", calibration=prose, device=device)
    plain, calibrated = lowbit.compare(narrow, outputs=[written, tmp_path / "gptq"], text=prose, context=32).contenders
    assert calibrated.kl < plain.kl
    for train in ("scales", "all"):
        distill = {"distill": {"steps": 24, "batch": 4, "train": train}}
        report = lowbit.compress(
            narrow, recipe | distill, tmp_path / train, calibration=prose, device=device, max_shard_size="50kB"
        )
        assert report.distillation.best_step and lowbit.verify(tmp_path / train, source=narrow).ok
        assert lowbit.evaluate(tmp_path / train, narrow, text=prose, context=32).kl < calibrated.kl


def test_overrides_and_sections(wide, out):
    overrides = [
        {"match": "*.v_proj", "quantize": {"bits": 6}},
        {"match": "*.0.mlp.up_proj", "quantize": {"type": "Q4_1"}},
    ]
    recipe = {
        "format": "gguf",
        "quantize": {"bits": 5},
        "overrides": overrides,
        "ignore": "*.k_proj",
        "head": {"bits": 8},
    }
    lowbit.compress(wide, recipe, out)
    names = ("blk.0.attn_q", "blk.0.attn_k", "blk.0.attn_v", "blk.0.ffn_up", "token_embd", "output")
    assert [types(out)[f"{name}.weight"] for name in names] == ["Q5_K", "BF16", "Q6_K", "Q4_1", "Q5_K", "Q8_0"]
    assert lowbit.verify(out, source=wide).ok


@pytest.mark.parametrize("kind", ["llama", "mixtral"])
def test_a_size_is_met_with_llama_cpps_types(tmp_path, out, prose, kind):
    source = llama_cpp.save(tmp_path / "source", kind, hidden_size=256, intermediate_size=256, **tiny.FAMILIES[kind])
    recipe = {"equalize": True, "quantize": {"type": "q4_0", "method": "auto"}, "calibration": SHORT}
    size = int(1.2 * lowbit.compress(source, recipe, out, dry_run=True).bytes)
    lowbit.compress(source, recipe, out, size=size, calibration=prose)
    assert 0.97 * size < sum(map(len, tiny.contents(out).values())) <= size
    assert {"F32", "Q4_0", "Q6_K"} < set(types(out).values())
    again = lowbit.compress(source, out / "recipe.yaml", tmp_path / "again", dry_run=True)
    assert {x.name: x.scheme for x in again.layers} == {x.name: x.scheme for x in lowbit.inspect(out).layers}


@pytest.mark.parametrize("method", ["rtn", "gptq"])
def test_an_interrupted_job_resumes_to_the_same_bytes(narrow, tmp_path, monkeypatch, method):
    def interrupt(location, tensor, write=data.write):
        if getattr(location.spec, "type", "") == "Q4_K" and next(down_projections):
            raise KeyboardInterrupt
        write(location, tensor)

    down_projections = itertools.count()
    recipe = {"equalize": True, "quantize": {"type": "q4_k", "method": method}, "calibration": SHORT, "format": "gguf"}
    lowbit.compress(narrow, recipe, tmp_path / "whole")
    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(data, "write", interrupt)
        lowbit.compress(narrow, recipe, tmp_path / "broken", max_shard_size="10kB")
    assert not (tmp_path / "broken").exists()
    assert lowbit.compress(narrow, recipe, tmp_path / "broken", max_shard_size="10kB").resumed
    assert tiny.contents(tmp_path / "broken") == tiny.contents(tmp_path / "whole")


def test_the_commands(cli, narrow, written, tmp_path):
    assert "llama.cpp" in cli("inspect", written).out
    assert cli("inspect", llama_cpp.gguf_in(written), "--json").json["bytes"] == lowbit.inspect(written).bytes
    assert (
        cli("eval", written, "--source", narrow, "--windows", 1, "--context", 8, "--plot", tmp_path / "a.svg").status
        == 0
    )
    assert cli("generate", written, "--prompt", "the", "--max-new-tokens", 2).status == 0
    assert "Rounded twice" in cli("compress", written, "-r", "rtn8", "-o", tmp_path / "again").err


def test_verify_finds_a_changed_byte(written, out):
    content = bytearray(llama_cpp.gguf_in(shutil.copytree(written, out)).read_bytes())
    content[-9000] ^= 1
    llama_cpp.gguf_in(out).write_bytes(content)
    assert "llama-IQ4_NL.gguf does not match its checksum" in lowbit.verify(out).files.problems[0]


@settings(suppress_health_check=[HealthCheck.function_scoped_fixture])
@given(st.integers(0, 1500) | st.integers(0, 16000), st.sampled_from([b"", b"\0", b"\x09", b"\x7f", b"\xff" * 8]))
def test_a_damaged_header_is_read_or_refused_in_words(written, tmp_path, place, junk):
    content = llama_cpp.gguf_in(written).read_bytes()
    (path := tmp_path / "damaged.gguf").write_bytes(content[:place] + (junk and junk + content[place + len(junk) :]))
    try:
        assert lowbit.inspect(path).layers and junk
    except lowbit.InputError as error:
        assert str(error).endswith(".")


@pytest.mark.parametrize(
    ("recipe", "message"),
    [
        ({"quantize": {"bits": 7}}, "no GGUF type of 7 bits"),
        ({"quantize": {"type": "fp8"}}, "GGUF has no 'type: fp8'"),
        ({"quantize": {"activations": "token"}}, "Remove 'activations'"),
        ({"quantize": {}, "prune": {}}, "no place for 'prune'"),
        ({"quantize": {"type": "q4_0"}, "format": "pack-quantized"}, "Use format: gguf"),
        ({"quantize": {}, "budget": {"bits": 3, "choices": [7]}}, "GGUF has none of them"),
    ],
)
def test_a_recipe_that_gguf_cannot_hold(narrow, out, recipe, message):
    with pytest.raises(lowbit.InputError, match=message):
        lowbit.compress(narrow, {"format": "gguf"} | recipe, out)


def test_experts_of_one_stack_share_a_type(tmp_path, out):
    source = llama_cpp.save(tmp_path / "source", "mixtral", num_local_experts=4)
    with pytest.raises(lowbit.InputError, match="Treat them alike"):
        lowbit.compress(source, {"quantize": {"type": "q8_0"}, "ignore": "*.experts.1.*"}, out)
    lowbit.compress(source, {"quantize": {"type": "q8_0"}, "ignore": "*.experts.*"}, out)
    assert types(out)["blk.0.ffn_up_exps.weight"] == "BF16" and lowbit.verify(out, source=source).ok
