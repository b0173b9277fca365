import json

import peft
import pytest

import lowbit
import tiny


@pytest.fixture
def tuned(hub, llama, tmp_path):
    settings = peft.LoraConfig(r=2, target_modules=["q_proj"], init_lora_weights=False)
    peft.get_peft_model(tiny.load(llama), settings).save_pretrained(tmp_path / "tuned")
    hub.add("me/local", tiny.contents(tmp_path / "tuned"))
    tiny.edit_json(tmp_path / "tuned/adapter_config.json", lambda c: c.update(base_model_name_or_path="lab/base"))
    return hub.add("me/tuned", tiny.contents(tmp_path / "tuned"))


def test_a_hub_adapter_brings_its_base_and_is_pinned(tuned, tmp_path, out):
    assert lowbit.compress("me/tuned", "rtn4", out, dry_run=True).dry_run
    lowbit.compress("me/tuned", "rtn4", out)
    lowbit.compress("lab/base", "rtn4", tmp_path / "other", adapter="me/tuned")
    assert tiny.contents(out) == tiny.contents(tmp_path / "other")
    manifest = json.loads((out / "lowbit.json").read_text())
    assert (manifest["source"]["id"], manifest["adapter"]["id"]) == ("lab/base", "me/tuned")
    assert "me/tuned" in (out / "README.md").read_text()
    tuned.commit("main", tuned.files() | {"adapter_model.safetensors": b"later"})
    assert lowbit.verify(out, source="me/tuned").ok and lowbit.verify(out, source="lab/base", adapter="me/tuned").ok


@pytest.mark.parametrize("base", ["lab/base", "me/both", "/home/me/base"])
def test_an_adapter_beside_the_weights_on_the_hub(hub, tuned, llama, tmp_path, out, base):
    """transformers takes the base that the adapter names, so weights that have it merged do not get it twice."""
    lowbit.compress("me/tuned", "rtn4", tmp_path / "expected")
    lowbit.decompress("me/tuned", tmp_path / "merged")
    tiny.edit_json(tmp_path / "tuned/adapter_config.json", lambda c: c.update(base_model_name_or_path=base))
    weights = tiny.contents(tmp_path / "merged" if base == "lab/base" else llama)
    hub.add("me/both", weights | tiny.contents(tmp_path / "tuned"))
    assert lowbit.compress("me/both", "rtn4", out, dry_run=True).dry_run
    lowbit.compress("me/both", "rtn4", out)
    assert tiny.contents(out)["model.safetensors"] == tiny.contents(tmp_path / "expected")["model.safetensors"]
    assert lowbit.verify(out, source="me/both").ok


@pytest.mark.parametrize(
    ("model", "options", "message"),
    [
        ("me/tuned", {"push_to_hub": "me/tuned"}, "would replace the adapter"),
        ("me/local", {}, "names the local folder"),
        ("lab/base", {"adapter": "lab/base"}, "no adapter_config.json"),
        ("me/tuned", {"adapter": "me/tuned"}, "an adapter itself"),
    ],
)
def test_what_is_refused(tuned, out, model, options, message):
    with pytest.raises(lowbit.InputError, match=message):
        lowbit.compress(model, "rtn4", out, **options)
