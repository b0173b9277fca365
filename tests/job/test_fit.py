"""The cache's size and `--fit`, against what llama.cpp allocates and what transformers keeps."""

import re
import shlex
import subprocess

import pytest
import torch

import any_family
import gguf_models
import llama_cpp
import lowbit
import tiny
from lowbit.readers import needs

RECIPE = {"quantize": {"group_size": 32}, "calibration": {"samples": 2, "length": 16}}
LONG = {"max_position_embeddings": 65536}


def allocated(folder, context):
    """The bytes of each kind of buffer that llama.cpp logs, which it rounds to 0.01 MiB."""
    options = ["-m", llama_cpp.gguf_in(folder), "-c", context, *shlex.split("-n 1 -p a -t 1 -no-cnv -fit off -v")]
    log = subprocess.run(["llama-completion", *map(str, options)], capture_output=True, check=True).stderr
    found = re.findall(r"CPU\w* +(\w+) buffer size = +([\d.]+) MiB", log.decode(errors="replace"))
    return {kind: sum(float(n) for name, n in found if name == kind) * 2**20 for kind in ("KV", "RS", "compute")}


@pytest.mark.llama_cpp
@pytest.mark.parametrize(
    ("name", "sizes"),
    [
        ("qwen3", {}),
        ("gemma3_text", {"sliding_window": 1024}),
        ("gemma4_text", {}),
        ("deepseek_v3, lite", {}),
        ("qwen3_5_text", {"linear_key_head_dim": 128, "linear_value_head_dim": 128}),
        ("nemotron_h", {"ssm_state_size": 128}),
        ("lfm2", {"conv_L_cache": 256}),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_the_cache_is_what_llama_cpp_allocates(tmp_path, out, name, sizes):
    source = gguf_models.save(tmp_path / "source", name, **LONG | sizes)
    report = lowbit.compress(source, "gguf-q4", out, fit="1GB", context=30_000, verify=False)
    found = allocated(out, 30_000)
    assert report.fit.cache_bytes == pytest.approx(found["KV"] + found["RS"], abs=0.015 * 2**20)
    assert report.cache.state_bytes == pytest.approx(found["RS"], abs=0.006 * 2**20)
    assert 0 < found["compute"] < report.fit.reader_bytes and lowbit.inspect(out).cache == report.cache


@pytest.mark.parametrize("kind", ["llama", "mistral", "qwen3", "gemma2", "phi3", "llava"])
def test_the_cache_is_what_transformers_keeps(tmp_path, kind):
    source = tiny.save_family(tmp_path, kind)
    with torch.no_grad():
        layers = tiny.load(source, tiny.auto_class(kind))(tiny.IDS[:1, :4]).past_key_values.layers
    by_token = [sum(x.keys.nbytes + x.values.nbytes for x in layers if x.is_sliding == s) // 4 for s in (False, True)]
    cache = lowbit.inspect(source).cache
    assert [cache.bytes_per_token, cache.window_bytes_per_token, cache.window] == [*by_token, 8 * bool(by_token[1])]


@pytest.mark.parametrize("kind", ["jamba", "mamba", "mamba2", "kimi_linear"])
def test_the_states_are_those_that_transformers_keeps(tmp_path, kind):
    with torch.no_grad():
        output = any_family.stock(kind, any_family.save(tmp_path, kind))(tiny.IDS[:1, :5], use_cache=True)
    layers = [x for x in (output.get("past_key_values") or output.cache_params).layers if hasattr(x, "conv_states")]
    values = sum(x.conv_states[0][..., 1:].numel() + x.recurrent_states[0].numel() for x in layers)  # but the oldest
    assert lowbit.inspect(tmp_path).cache.state_bytes == 4 * values > 0


def test_a_longer_context_leaves_less_for_the_weights(cli, tmp_path, out):
    source = tiny.save(tmp_path / "source", **LONG)
    with pytest.raises(lowbit.InputError, match="shorter --context") as refusal:
        lowbit.compress(source, RECIPE, out, fit="1MB", context="32k")
    fit = re.search(r"--fit (\S+) leaves", str(refusal.value))[1]
    tight, roomy = (lowbit.compress(source, RECIPE, out, fit=fit, context=n, dry_run=True) for n in ("32K", 8192))
    assert tight.fit.cache_bytes == 32768 * tight.cache.bytes_per_token == 4 * roomy.fit.cache_bytes
    assert tight.bytes + tight.fit.cache_bytes < needs.USABLE_SHARE * float(fit.removesuffix("MB")) * 1e6
    assert tight.bits_per_weight < 6 and {layer.bits for layer in roomy.layers} == {8}
    assert "of cache at 8,192 tokens" in cli("compress", source, "--fit", "24GB", "-o", out).out


@pytest.mark.parametrize(
    ("kind", "options", "message"),
    [
        ("llama", ["--context", "32k"], "Add --fit"),
        ("llama", ["--fit", "1GB", "--context", "32k"], "past the model's 128 positions"),
        ("llama", ["--fit", "1GB", "--context", "long"], "no number of tokens"),
        ("llama", ["--fit", "1GB", "--for", "transformers"], "unpacks the weights"),
        ("bert", ["--fit", "1GB"], "Use --size"),
    ],
)
def test_a_fit_that_means_nothing_is_refused(cli, tmp_path, out, kind, options, message):
    result = cli("compress", tiny.save_family(tmp_path / "source", kind), "-o", out, *options)
    assert result.status == 2 and message in result.err
