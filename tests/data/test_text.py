"""Documents as windows of tokens, judged by the tokenizer's own chat template."""

import json
import shutil

import pytest
import torch
import transformers

import lowbit
import tiny
from data.files import CALL, CHAT, IDS, RECORD, WORDS, in_every_container, write_jsonl
from lowbit.data.text import read_documents, start_tokens, windows


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (" \n", "is empty"),
        ('{"text": "w5 w6"}', "only 2 tokens"),
        (f'{RECORD}\n{{"prompt": "w5"}}', "line 2 has neither 'text' nor 'messages'"),
        (f"{RECORD}\n{{oops", "line 2 is not valid JSON"),
        ('{"messages": [{"from": "human"}]}', "without 'role' or 'content'"),
    ],
    ids=range(5),
)
def test_bad_text_is_refused_in_the_plan(cli, talker, tmp_path, out, content, message):
    (tmp_path / "a.jsonl").write_text(content)
    result = cli("compress", talker, "-r", "sparse24", "-o", out, "--calibration", tmp_path / "a.jsonl", "--dry-run")
    assert result.status == 2 and message in result.err


def test_too_little_text_is_used_with_a_warning(talker, tmp_path, out):
    (tmp_path / "a.txt").write_text(WORDS)
    assert "gives 40 tokens" in lowbit.compress(talker, "sparse24", out, calibration=tmp_path / "a.txt").warnings[1]


TOOLS = [{"type": "function", "function": {"name": "w20", "description": "w21"}}]
TURNS = [
    {"role": "user", "content": WORDS},
    {"role": "assistant", "content": "", "reasoning_content": "w23", "tool_calls": [CALL]},
    {"role": "tool", "content": "w24", "tool_call_id": "w25"},
]
TEMPLATE = """{% for t in tools or [] %}{{ t.function.description }} {% endfor %}{% for m in messages %}
w3 {{ m.content }} {{ m.reasoning_content }} {{ m.tool_call_id }}
{% if 'tool_calls' in m %}w4 {{ m.tool_calls[0].function.arguments.city }} {% endif %}{% endfor %}"""


def test_a_chat_goes_whole_through_the_template_from_any_container(talker, tmp_path):
    tokenizer = transformers.AutoTokenizer.from_pretrained(talker, chat_template=TEMPLATE)
    as_openai = CALL | {"function": {"name": "w20", "arguments": '{"city": "w22"}'}}
    turns = [TURNS[0], TURNS[1] | {"content": None, "tool_calls": [as_openai]}, TURNS[2]]
    first, second = (tokenizer.apply_chat_template(*chat)["input_ids"] for chat in [(TURNS, TOOLS), (TURNS[:1],)])
    assert {21, 22, 23, 24, 25} <= set(first)
    for path in in_every_container(tmp_path, [{"messages": turns, "tools": TOOLS}, {"messages": turns[:1]}]):
        assert windows(read_documents(path), tokenizer, 1, 128, 96).tolist() == [[*first, 2, *second]], path


def test_a_recipe_names_its_data_beside_it_and_the_output_does_not(talker, tmp_path, out):
    write_jsonl(tmp_path / "secret/train.jsonl", [{"title": "w5", "body": WORDS}])
    (tmp_path / "r.yaml").write_text("prune: {}\ncalibration: {text: secret, split: train, column: body}")
    report = lowbit.compress(talker, tmp_path / "r.yaml", out, verify=False)
    assert "gives 40 tokens" in report.warnings[1]
    assert not any(b"secret" in content for content in tiny.contents(out).values())


GPTQ = {"quantize": {"method": "gptq"}, "calibration": {"samples": 1, "length": 32}}


def test_what_a_template_renders_is_checked(talker, tmp_path):
    def tokens(turn):
        template = "{% for m in messages %}w3 " + turn + "{% endfor %}"
        tokenizer = transformers.AutoTokenizer.from_pretrained(talker, chat_template=template)
        return windows(read_documents(tmp_path / "a.jsonl"), tokenizer, 1, 128, 96).tolist()

    (tmp_path / "a.jsonl").write_text(CHAT)
    assert tokens("{% for part in m.content %}{{ part.text }}{% endfor %}") == [[3, *IDS]]
    with pytest.raises(lowbit.InputError, match="leaves out the text of 'user' turns"):
        tokens("{% if m.role == 'human' %}{{ m.content }}{% endif %}")


def test_a_model_with_other_code_is_not_calibrated_as_transformers_class(talker, text, tmp_path, out):
    def plan(name):
        config = json.loads((talker / "config.json").read_text()) | {"auto_map": {"AutoModelForCausalLM": name}}
        (model / "config.json").write_text(json.dumps(config))
        return lowbit.compress(model, GPTQ, out, calibration=text, dry_run=True)

    model = shutil.copytree(talker, tmp_path / "model")
    assert any("transformers' LlamaForCausalLM" in warning for warning in plan("own.LlamaForCausalLM").warnings)
    with pytest.raises(lowbit.InputError, match=r"own\.OtherForCausalLM.*such as rtn4"):
        plan("own.OtherForCausalLM")
    assert lowbit.compress(model, "rtn4", out).layers


def test_a_bos_that_only_the_template_adds_opens_every_window(talker, text, tmp_path):
    model = shutil.copytree(talker, tmp_path / "model")
    (model / "chat_template.jinja").write_text("{{ bos_token }}" + (model / "chat_template.jinja").read_text())
    ids = torch.cat([torch.ones(3, 1, dtype=torch.long), tiny.random_ids(3000)[:93].view(3, 31)], 1)
    with torch.no_grad():
        expected = float(tiny.load(model, dtype=torch.float32)(ids, labels=ids).loss.exp())
    assert lowbit.evaluate(model, model, text=text, context=32, windows=3).perplexity == pytest.approx(expected, 1e-4)
    (tmp_path / "a.jsonl").write_text(CHAT)
    tokenizer = transformers.AutoTokenizer.from_pretrained(model)
    assert windows(read_documents(tmp_path / "a.jsonl"), tokenizer, 1, 128, 96).tolist() == [[1, 3, *IDS, 4]]
    assert lowbit.generate(model, "w5 w6", chat=False, max_new_tokens=1).prompt_tokens == 3


def test_a_bos_that_opens_every_turn_is_no_start_token(talker):
    template = "{% for m in messages %}{{ bos_token }}{{ m.content }}{% endfor %}"
    assert start_tokens(transformers.AutoTokenizer.from_pretrained(talker, chat_template=template)) == []
