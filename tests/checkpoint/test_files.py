"""Text, configs and sizes as people write them."""

import json

import pytest
import transformers
from hypothesis import given
from hypothesis import strategies as st

from lowbit import InputError
from lowbit.api.common import parse_size
from lowbit.checkpoint.config import read_config
from lowbit.checkpoint.files import decode

FRENCH = "L\u2019été dernier, à Noël, nous étions près de la forêt.\n"
ENGLISH = "The committee met on Tuesday and agreed.\n" * 100 + "In a café.\n"


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16", "utf-32"])
@pytest.mark.parametrize("text", [FRENCH, ENGLISH, "café", "„groß“ und schön für Bären", "5 € “½”"], ids=range(5))
def test_text_in_each_encoding(text, encoding):
    assert decode(text.replace("\n", "\r\n").encode(encoding), "a.txt") == text


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
@pytest.mark.parametrize("text", [FRENCH, ENGLISH], ids=["french", "english"])
def test_a_last_character_that_is_cut_in_half_is_dropped(text, encoding):
    assert decode(f"{text}é".encode(encoding)[:-1], "a.txt") == text


@given(st.integers(0, 60), st.integers(200, 300))
def test_utf8_cut_anywhere_is_read_or_refused_but_never_garbled(start, end):
    try:
        assert decode((FRENCH * 5).encode()[start:end], "a.txt") in FRENCH * 5
    except InputError as error:
        assert "Save it as UTF-8" in str(error)


@pytest.mark.parametrize("text", ["Use ~{name~} +AGE-", "\x1b[31mred", '<meta charset="koi8-r">é', "%PDF é", "Ã©"])
def test_valid_utf8_is_never_taken_for_anything_else(text):
    assert decode(text.encode(), "a.txt") == text
    assert decode((ENGLISH[:41] * 9000 + text).encode(), "a.txt").endswith(text)


@pytest.mark.parametrize(
    "line",
    [
        "Это обычное предложение".encode("cp1251"),
        "这是一个普通的句子".encode("gbk"),
        "평범한 문장입니다".encode("euc-kr"),
        "これは普通の文章です".encode("shift_jis"),
        FRENCH.encode("cp1252"),
        FRENCH.strip().encode() + b"\xe9 ",
    ],
    ids=range(6),
)
def test_older_encodings_and_stray_bytes_are_refused_by_line(line):
    with pytest.raises(InputError, match=r"a\.txt, line 102 has the byte 0x.*Save it as UTF-8"):
        decode(ENGLISH.encode() + line, "a.txt")


@pytest.fixture
def mend(tmp_path):
    def mend(config):
        (tmp_path / "config.json").write_text(json.dumps(config))
        return json.dumps(read_config(tmp_path / "config.json"))  # as text, in which 1, 1.0 and true differ

    return mend


@pytest.mark.parametrize(
    "values",
    [
        {"model_size": "7", "num_parameters": "135", "use_case": "True", "font_size": 12.0, "date_range": "2020"},
        {"id2label": {"0": "1", "1": "True"}, "label2id": {"shoe_size": "0", "num_doors": "1"}},
        {"task_specific_params": {"a": {"num_beams": "4", "dtype": "Text", "hidden_size": 3.0, "use_cache": "true"}}},
        {"rope_theta": 10000.0, "attention_dropout": 0.0, "rope_scaling": {"rope_type": "linear", "factor": 2.0}},
        {"sliding_window": 8.0, "hidden_act": "SwiGLU"},
        {"model_type": "mamba", "time_step_rank": "8"},
    ],
)
def test_a_value_that_transformers_accepts_is_never_changed(mend, values):
    config = {"model_type": "llama"} | values
    assert transformers.AutoConfig.for_model(**json.loads(json.dumps(config)))
    assert mend(config) == json.dumps(config)


def test_names_that_a_models_own_code_reads_keep_their_case(mend):
    config = {"model_type": "custom", "hidden_act": "GELU", "hidden_size": 64}
    assert mend(config | {"hidden_size": "64"}) == json.dumps(config)


@pytest.mark.parametrize(
    ("kind", "slips", "meant"),
    [
        ("llama", {"rope_theta": "1e4", "initializer_range": "1"}, {"rope_theta": 1e4, "initializer_range": 1.0}),
        ("llama", {"torch_dtype": "Float16", "use_cache": "True"}, {"torch_dtype": "float16", "use_cache": True}),
        ("llama", {"rope_scaling": {"factor": "2.0"}}, {"rope_scaling": {"factor": 2.0}}),
        ("qwen2", {"head_dim": "16", "sliding_window": 8.0}, {"head_dim": 16, "sliding_window": 8}),
        ("gpt2", {"num_hidden_layers": "2"}, {"num_hidden_layers": 2}),
        ("deepseek_v3", {"kv_lora_rank": "32"}, {"kv_lora_rank": 32}),
        ("llava", {"text_config": {"vocab_size": 96.0}}, {"text_config": {"vocab_size": 96}}),
        ("gemma3", {"vision_config": {"patch_size": "14"}}, {"vision_config": {"patch_size": 14}}),
    ],
)
def test_slips_are_mended(mend, kind, slips, meant):
    assert mend({"model_type": kind} | slips) == json.dumps({"model_type": kind} | meant)


def test_sizes():
    sizes = {"2GB": 2 * 10**9, " 500 m ": 5 * 10**8, "1.5KiB": 1536, "2Gi": 2**31, "7b": 7, 1000: 1000}
    assert {text: parse_size(text) for text in sizes} == sizes
    for text in ("big", "2,5GB", "2GB each", "0", "-1", "1e9", "", "9" * 400):
        with pytest.raises(InputError, match="no size"):
            parse_size(text)
