"""A GGUF's name, type, sampling settings and end tokens."""

import json

import gguf
import pytest

import llama_cpp
import lowbit
from lowbit.checkpoint.gguf import Blocks
from lowbit.checkpoint.names import type_tag
from lowbit.targets.gguf.metadata import file_type


@pytest.mark.parametrize(
    ("shares", "name"),
    [
        *(({type: 1}, type) for type in ("Q8_0", "Q6_K", "Q4_0", "IQ4_NL", "IQ4_XS", "Q2_K", "TQ2_0")),
        *(({type: 1}, type) for type in ("IQ3_S", "IQ3_XXS", "IQ2_S", "IQ2_XS", "IQ2_XXS")),
        *(({type: 1}, f"{type}_S") for type in ("Q3_K", "Q4_K", "Q5_K")),
        ({"Q4_K": 6, "Q6_K": 1}, "Q4_K_M"),
        ({"Q3_K": 3, "Q4_K": 2}, "Q3_K_M"),
        ({"IQ2_S": 6, "IQ3_S": 1}, "IQ2_M"),
        ({"IQ2_XS": 4, "IQ3_S": 3, "Q4_K": 3}, "IQ3_XS"),
    ],
)
def test_a_mix_has_the_nearest_of_llama_cpps_names(shares, name):
    tensors = {f"blk.0.{type}": Blocks.of(type, (rows, 256)) for type, rows in shares.items()}
    assert file_type(tensors | {"token_embd.weight": Blocks.of("Q8_0", (99, 256))}) == name
    assert type_tag(f"a-{name}.gguf") == name and f"MOSTLY_{name}" in gguf.LlamaFileType.__members__


def test_a_local_model_is_named_for_its_family_and_the_report_ends_with_its_command(cli, wide, out):
    lines = cli("compress", wide, "-r", "gguf-q8", "-o", out).out.splitlines()
    assert lines[-1].split() == ["Serve", "llama-server", "-m", f"{out}/llama-Q8_0.gguf"]
    printed = cli("compress", wide, "-r", "gguf-q8", "-o", out, "--for", "ollama", "--overwrite").out
    assert printed.endswith(f"ollama create llama:Q8_0 -f {out}/Modelfile && ollama run llama:Q8_0\n")
    assert cli("inspect", out, "--json").json["weight_files"] == ["llama-Q8_0.gguf"]
    assert llama_cpp.keys(out)["general.file_type"] == gguf.LlamaFileType.MOSTLY_Q8_0


def generating(folder, token=2, **settings):
    llama_cpp.add_tokenizer(llama_cpp.save_saying(folder, token), extra_special_tokens=["<|eot_id|>", "<a>", "<b>"])
    (folder / "generation_config.json").write_text(json.dumps(settings))
    return folder


@pytest.mark.parametrize(
    ("settings", "expected", "lost"),
    [
        ({"use_cache": True, "num_beams": 1, "pad_token_id": 0}, {}, ""),
        ({"do_sample": True, "top_k": 20}, {"temp": 1, "top_k": 20, "top_p": 1, "min_p": 0}, ""),
        ({"do_sample": False, "temperature": 0.5}, {"temp": 0}, ""),
        ({"temperature": 0.5, "top_k": -1, "repetition_penalty": 1.5}, {"top_k": 0, "penalty_last_n": 512}, ""),
        ({"temperature": "hot", "num_beams": 4, "stop_strings": ["x"]}, {}, "temperature, num_beams, stop_strings."),
    ],
)
def test_generation_settings_are_carried_or_named(tmp_path, out, settings, expected, lost):
    report = lowbit.compress(generating(tmp_path / "source", **settings), "gguf-q8", out, verify=False)
    found = {key.split(".")[2]: x for key, x in llama_cpp.keys(out).items() if key.startswith("general.sampling.")}
    assert expected.items() <= found.items() and bool(found) == bool(expected)
    assert "".join(warning.partition("generation settings: ")[2] for warning in report.warnings) == lost


@pytest.mark.llama_cpp
@pytest.mark.parametrize("token", [601, 602, 603, 3])
def test_llama_cpp_samples_as_the_source_and_stops_at_each_end_token_or_that_is_named(tmp_path, out, token):
    ends = {"eos_token_id": [2, 601, 602, 603, 3]}
    source = generating(tmp_path / "source", token, do_sample=True, temperature=0.5, top_k=20, **ends)
    report = lowbit.compress(source, "gguf-q8", out, verify=False)
    assert "will not stop at '<|user|>'. " in str(report.warnings)
    with llama_cpp.server(report.readers[0].command_for(str(out)) + " --special") as ask:
        answer = ask("/completion", prompt="a", n_predict=4, stop=["<|user|>"])
    assert answer["stop_type"] == ("word" if token == 3 else "eos")
    used = answer["generation_settings"]
    assert (used["temperature"], used["top_k"], used["top_p"], used["min_p"]) == (0.5, 20, 1, 0)
    assert used["samplers"].index("temperature") < used["samplers"].index("top_p")
