"""GGUFs on the hub, and their cards' commands in llama.cpp and Ollama."""

import os
import re
import shutil
import subprocess
import sys
from pathlib import Path

import pytest
import transformers

import llama_cpp
import lowbit
import tiny

Q4_0 = {"quantize": {"type": "q4_0"}}
RELEASED = Path(__file__).parents[1] / "released/0.2.0/gguf"
# As Mistral's: it adds the first token itself, and puts the system message into the last question.
LATE_SYSTEM = """{{ bos_token }}{% for m in messages if m.role != 'system' %}
{%- if m.role == 'user' %}[INST]{% if loop.last and messages[0].role == 'system' %}{{ messages[0].content }}

{% endif %}{{ m.content }}[/INST]{% else %}{{ m.content }}{{ eos_token }}{% endif %}{% endfor %}"""
# With a default system message, and text that means something to Go or to a Modelfile.
DEFAULT_SYSTEM = '''{% if messages[0].role != 'system' %}Be """ {{ "{{" }} .Prompt }} \\ kind\u00a0🙂
PARAMETER x{% endif %}{% for m in messages %}<|user|>{{ m.role }}
{{ m.content }}</s>{% endfor %}{% if add_generation_prompt %}<|user|>assistant <think>{% endif %}'''
CHAT = [{"role": role, "content": f"the {i}"} for i, role in enumerate(["system", *["user", "assistant"] * 2, "user"])]


def commands(card, program):
    return re.search(rf"With {program}:\n\n```sh\n(.*?)\n```", card, re.DOTALL)[1]


def card_of(hub, repo):
    return hub.repos[repo].files()["README.md"].decode()


def ggufs(hub, repo):
    return sorted(name for name in hub.repos[repo].files() if name.endswith(".gguf"))


@pytest.fixture
def shared(hub, tmp_path):
    """A repository to which two types were pushed. Gives the report of the second."""
    hub.add("lab/Talker", tiny.contents(llama_cpp.save(tmp_path / "talker")))
    hub.add("me/small", dict.fromkeys(["Old.Q4_0.gguf", "other/Old-Q6_K.gguf"], b"another tool's"))
    lowbit.compress("lab/Talker", "gguf-q8", tmp_path / "8", push_to_hub="me/small")
    return lowbit.compress("lab/Talker", Q4_0, tmp_path / "4", push_to_hub="me/small").pushed


def test_types_share_a_repository_and_each_replaces_its_own(hub, shared, tmp_path):
    assert ggufs(hub, "me/small") == ["Talker-Q4_0.gguf", "Talker-Q8_0.gguf", "other/Old-Q6_K.gguf"]
    assert shared.removed == ["Old.Q4_0.gguf"]
    assert "still holds Talker-Q8_0.gguf, other/Old-Q6_K.gguf" in str(shared.warnings)
    assert llama_cpp.keys(tmp_path / "4")["general.base_model.0.repo_url"] == "https://huggingface.co/lab/Talker"
    assert commands(card_of(hub, "me/small"), "llama.cpp") == "llama-server -hf me/small:Q4_0"
    assert lowbit.verify("me/small", source="lab/Talker").ok
    assert lowbit.inspect("me/small").weight_files == ["Talker-Q4_0.gguf"]


def test_an_earlier_releases_file_is_pushed_and_then_replaced(hub, tmp_path, out):
    lowbit.push(RELEASED, "me/small")
    assert commands(card_of(hub, "me/small"), "llama.cpp") == "llama-server -hf me/small"
    lowbit.compress(llama_cpp.save(tmp_path / "talker"), "gguf-q8", out, push_to_hub="me/small")
    assert ggufs(hub, "me/small") == ["llama-Q8_0.gguf"]


def test_an_edited_modelfile_is_sent(hub, tmp_path, out):
    lowbit.compress(llama_cpp.save(tmp_path / "talker"), "gguf-q8", out)
    with (out / "Modelfile").open("a") as file:
        file.write("PARAMETER num_ctx 64\n")
    lowbit.push(out, "me/small")
    assert hub.repos["me/small"].files()["Modelfile"].endswith(b"num_ctx 64\n")


def test_a_vision_tower_travels_with_its_model(hub, tmp_path, out):
    text = tiny.SIZES | llama_cpp.SIZES | {"head_dim": 32, "query_pre_attn_scalar": 32}
    text |= {"layer_types": ["sliding_attention", "full_attention"]}
    vision = tiny.VISION | {"image_size": 28, "patch_size": 14}
    config = transformers.Gemma3Config(text_config=text, vision_config=vision, mm_tokens_per_image=4)
    transformers.Gemma3ForConditionalGeneration(config).save_pretrained(source := tmp_path / "source")
    transformers.Gemma3ImageProcessorPil(size={"height": 28, "width": 28}).save_pretrained(source)
    report = lowbit.compress(llama_cpp.add_tokenizer(source), "gguf-q8", out, push_to_hub="me/small")
    model, tower = ggufs(hub, "me/small")
    assert report.readers[0].command == f"llama-server -m MODEL/{model} --mmproj MODEL/{tower}"
    assert commands(card_of(hub, "me/small"), "llama.cpp") == "llama-server -hf me/small:Q8_0"
    assert lowbit.verify("me/small").ok and lowbit.inspect("me/small").weight_files == [model, tower]


def test_a_models_name_cannot_mislead_llama_cpp(hub, tmp_path, out):
    hub.add("lab/MODEL-mtp-Q4_K_M-imatrix-GGUF", tiny.contents(llama_cpp.save(tmp_path / "talker")))
    report = lowbit.compress("lab/MODEL-mtp-Q4_K_M-imatrix-GGUF", "gguf-q8", out, dry_run=True)
    assert report.readers[0].command_for("my dir") == "llama-server -m 'my dir'/MODEL-MTP-IMATRIX-Q8_0.gguf"


@pytest.mark.llama_cpp
@pytest.mark.parametrize("type", ["Q4_0", "Q8_0"])
def test_llama_server_finds_each_type(hub, shared, tmp_path, type):
    command = commands(card_of(hub, "me/small"), "llama.cpp").replace("Q4_0", type)
    with llama_cpp.server(command, {"MODEL_ENDPOINT": hub.url, "LLAMA_CACHE": str(tmp_path / "llama")}) as ask:
        assert ask("/props")["model_path"].endswith(f"/Talker-{type}.gguf")
        assert ask("/apply-template", messages=CHAT[1:2])["prompt"] == "<|user|>the 1</s>"


@pytest.fixture(scope="module")
def ollama(tmp_path_factory):
    """A function that asks Ollama's server, and the environment for its command."""
    if not shutil.which("ollama"):
        pytest.skip("needs Ollama; 'make test-llama-cpp' installs it and runs these")
    home, address = tmp_path_factory.mktemp("ollama"), llama_cpp.free_address()
    own = {"HOME": str(home), "OLLAMA_MODELS": str(home / "models"), "OLLAMA_HOST": address, "OLLAMA_NO_CLOUD": "1"}
    with llama_cpp.serving(["ollama", "serve"], address, "/api/version", env=os.environ | own) as ask:
        yield ask, own


@pytest.mark.llama_cpp
@pytest.mark.parametrize(
    ("template", "repo"), [(LATE_SYSTEM, None), (DEFAULT_SYSTEM, "me/small")], ids=["local", "hub"]
)
def test_ollama_runs_the_cards_commands_with_the_chat_template(hub, ollama, tmp_path, template, repo):
    source = llama_cpp.save_saying(tmp_path / "source", 3)
    llama_cpp.add_tokenizer(source, llama_cpp.byte_level(adds_start=not repo), chat_template=template)
    (source / "generation_config.json").write_text('{"eos_token_id": [2, 0, 1, 3], "temperature": 0.5}')
    lowbit.compress(source, "gguf-q8", folder := tmp_path / ("out" if repo else "MODEL"), push_to_hub=repo)
    script = commands(card_of(hub, repo) if repo else (folder / "README.md").read_text(), "Ollama")
    ask, own = ollama
    own = own | {"HF_ENDPOINT": hub.url, "HF_HUB_DISABLE_UPDATE_CHECK": "1", "HF_HUB_DISABLE_TELEMETRY": "1"}
    own["PATH"] = os.pathsep.join([str(Path(sys.executable).parent), os.environ["PATH"]])
    subprocess.run(["sh", "-ec", script], input=b"Hello", cwd=tmp_path, env=os.environ | own, check=True, timeout=120)

    name, tokenizer = script.split()[-1], transformers.AutoTokenizer.from_pretrained(source)
    assert re.search(r"temperature +0.5", ask("/api/show", model=name)["parameters"])
    for chat in (CHAT, CHAT[:2], CHAT[1:], CHAT[1:2]):
        expected = tokenizer.apply_chat_template(chat, add_generation_prompt=True).input_ids
        request = {"model": name, "messages": chat, "stream": False, "options": {"num_predict": 4}}
        prompt = ask("/api/chat", **request, _debug_render_only=True)["_debug_info"]["rendered_template"]
        assert tokenizer(prompt).input_ids == expected
        answer = ask("/api/chat", **request)
        assert (answer["prompt_eval_count"], answer["done_reason"]) == (len(expected), "stop")
