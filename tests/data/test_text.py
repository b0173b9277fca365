"""Data sets as tokens, judged by the tokenizer's own chat template."""

import csv
import gzip
import json
import shutil
import subprocess
import sys

import datasets
import numpy
import pyarrow
import pyarrow.feather
import pyarrow.parquet
import pytest
import torch
import transformers
from hypothesis import assume, given
from hypothesis import strategies as st

import lowbit
import tiny
from lowbit.data import rows
from lowbit.data.records import Chat
from lowbit.data.rows import parsed_cell
from lowbit.data.text import read_documents, start_tokens, windows

WORDS = tiny.as_words(tiny.random_ids(40))
RECORD, IDS = json.dumps({"text": WORDS}), tiny.random_ids(40).tolist()
PNG = b"\x89PNG\r\n\x1a\n\0\0\0\rIHDR"
CHAT = json.dumps({"messages": [{"role": "user", "content": WORDS}]})


@pytest.mark.parametrize(
    ("name", "content", "expected"),
    [
        ("a.txt", WORDS.encode("utf-8-sig"), IDS),
        ("a.txt", WORDS.replace(" ", "\r\n").encode("utf-16"), IDS),
        ("a.jsonl", f"{RECORD}\r\n\r\n{RECORD}".encode("utf-8-sig"), [*IDS, 2, *IDS]),
        ("a.txt", f"{RECORD}\n{RECORD.replace('text', 'Text')}\n".encode(), [*IDS, 2, *IDS]),
        ("a.json", f"[\n{RECORD},\n{RECORD}]".encode(), [*IDS, 2, *IDS]),
        ("a.jsonl", CHAT.encode(), [3, *IDS, 4]),
    ],
    ids=range(6),
)
def test_text_as_people_save_it(talker, tmp_path, name, content, expected):
    (tmp_path / name).write_bytes(content)
    tokenizer = transformers.AutoTokenizer.from_pretrained(talker)
    assert windows(read_documents(tmp_path / name), tokenizer, 4, 128, 96).tolist() == [expected]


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


def write_jsonl(path, records):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text("".join(json.dumps(record) + "\n" for record in records))
    return path


def write_csv(path, records, **dialect):
    with path.open("w", newline="", encoding="utf-8-sig") as file:
        writer = csv.DictWriter(file, list(dict.fromkeys(key for record in records for key in record)), **dialect)
        writer.writeheader()
        writer.writerows({k: json.dumps(v) if isinstance(v, list | dict) else v for k, v in r.items()} for r in records)
    return path


def in_every_container(folder, records):
    keys = dict.fromkeys(key for record in records for key in record)
    table = pyarrow.table({key: [record.get(key) for record in records] for key in keys})
    lines = write_jsonl(folder / "a.jsonl", records).read_bytes()
    (folder / "a.json").write_text(json.dumps(records, indent=2))
    (folder / "a.JSON.GZ").write_bytes(gzip.compress(lines))
    (folder / "a.jsonl.zst").write_bytes(pyarrow.compress(lines, "zstd", asbytes=True))
    (folder / "a.csv.gz").write_bytes(gzip.compress(write_csv(folder / "a.csv", records).read_bytes()))
    write_csv(folder / "excel.csv", records, delimiter=";")
    write_csv(folder / "a.tsv", records, delimiter="\t")
    pyarrow.parquet.write_table(table, folder / "a.parquet", row_group_size=1)
    pyarrow.feather.write_feather(table, folder / "a.arrow")
    table.to_pandas().to_csv(folder / "pandas.csv")
    datasets.Dataset(table).save_to_disk(folder / "saved")
    for i, record in enumerate(records):
        write_jsonl(folder / "parts" / f"part-{i + 9}.jsonl", [record])
    (folder / "parts/README.md").write_text("About this data set")
    return sorted(folder.iterdir())


def test_the_same_rows_give_the_same_weights_in_any_container(talker, tmp_path):
    texts = [f'{tiny.as_words(tiny.random_ids(50, i))} ,;"é"\nw5' for i in range(3)]
    containers = in_every_container(tmp_path / "data", [{"id": i, "body": text} for i, text in enumerate(texts)])
    recipe, found = {"quantize": {"method": "gptq"}, "calibration": {"samples": 4, "length": 32}}, set()
    for i, path in enumerate(containers):
        assert list(read_documents(path)) == texts
        lowbit.compress(talker, recipe, tmp_path / str(i), calibration=path, verify=False)
        found.add((tmp_path / str(i) / "model.safetensors").read_bytes())
    assert len(containers) == 13 and len(found) == 1


TOOLS = [{"type": "function", "function": {"name": "w20", "description": "w21"}}]
CALL = {"type": "function", "function": {"name": "w20", "arguments": {"city": "w22"}}}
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


def chat(*turns, tools=None):
    return Chat([{"role": role, "content": content} for role, content in turns], tools)


QA = chat(("user", "q"), ("assistant", "a"))


@pytest.mark.parametrize(
    ("record", "expected"),
    [
        (
            {"system": "s", "conversations": [{"from": "human", "value": "q"}, {"from": "gpt", "value": "a"}]},
            chat(("system", "s"), ("user", "q"), ("assistant", "a")),
        ),
        (
            {"conversations": [{"from": "function_call", "value": json.dumps(CALL["function"])}], "tools": "[{}]"},
            Chat([{"role": "assistant", "content": "", "tool_calls": [CALL]}], [{}]),
        ),
        ({"instruction": "q", "input": "i", "output": "a"}, chat(("user", "q\n\ni"), ("assistant", "a"))),
        (
            {"instruction": "q", "input": "", "output": "a", "history": [["p", "b"]]},
            chat(("user", "p"), ("assistant", "b"), ("user", "q"), ("assistant", "a")),
        ),
        ({"messages": str([{"role": "user", "content": "q"}])}, chat(("user", "q"))),
        ({"instruction": "q", "output": None, "response": "a"}, QA),
        ({"prompt": "q", "completion": "a"}, QA),
        ({"prompt": QA.messages[:1], "completion": QA.messages[1:]}, QA),
        ({"contents": [{"role": "user", "parts": [{"text": "q"}]}, {"role": "model", "parts": [{"text": "a"}]}]}, QA),
        ({"messages": [{"role": "user", "message": "q"}, {"role": "assistant", "message": "a"}]}, QA),
        ({"messages": [{"role": "user", "content": ["q"]}, {"role": "assistant", "content": ["", "a"]}]}, QA),
    ],
    ids=range(11),
)
def test_the_shapes_of_a_record(tmp_path, record, expected):
    for path in in_every_container(tmp_path, [record]):
        assert list(read_documents(path)) == [expected], path


@given(
    st.lists(st.text('ab é,;|\t"\n', min_size=1).filter(str.strip), min_size=1), st.sampled_from(",;\t"), st.booleans()
)
def test_any_text_comes_back_from_a_csv_file(tmp_path_factory, texts, delimiter, alone):
    assume(delimiter != "\t" or not any("\t" in text and "\n" in text for text in texts))  # they look like two rows
    records = [{"text": text} if alone else {"id": "x", "text": text} for text in texts]
    path = write_csv(tmp_path_factory.getbasetemp() / "any.csv", records, delimiter=delimiter)
    assert list(read_documents(path)) == texts


@given(st.lists(st.lists(st.sampled_from([*"'\"\\\n]}{ é", "array(", ", dtype=object"])).map("".join), min_size=1))
def test_any_list_comes_back_from_what_numpy_prints(texts):
    parts = numpy.array(texts, dtype=object)
    assert parsed_cell(str(parts)) == texts
    assert parsed_cell(str(numpy.array([{"content": parts}] * 2))) == [{"content": texts}] * 2


def test_an_ambiguous_column_is_asked_for(cli, talker, tmp_path):
    for path in in_every_container(tmp_path, [{"id": 1, "Title": "w5", "body": WORDS}]):
        with pytest.raises(lowbit.InputError, match=r"--column: title, body\."):
            read_documents(path)
        with pytest.raises(lowbit.InputError, match=r"no column 'bdy'.*title, body"):
            read_documents(path, column="bdy")
        assert list(read_documents(path, column="Body")) == [WORDS]
    result = cli("eval", talker, "--source", talker, "--text", tmp_path / "a.csv", "--column", "body", "--json")
    assert (result.json["context"], result.json["text"]) == (40, "a.csv, body")


def test_the_splits_of_a_folder_are_never_mixed(tmp_path):
    splits = {name: datasets.Dataset.from_list([{"text": f"in {name}"}]) for name in ("train", "test")}
    datasets.DatasetDict(splits).save_to_disk(tmp_path)
    with pytest.raises(lowbit.InputError, match="--split: train, test"):
        read_documents(tmp_path)
    assert list(read_documents(tmp_path, split="test")) == ["in test"]


def test_a_recipe_names_its_data_beside_it_and_the_output_does_not(talker, tmp_path, out):
    write_jsonl(tmp_path / "secret/train.jsonl", [{"title": "w5", "body": WORDS}])
    (tmp_path / "r.yaml").write_text("prune: {}\ncalibration: {text: secret, split: train, column: body}")
    report = lowbit.compress(talker, tmp_path / "r.yaml", out, verify=False)
    assert "gives 40 tokens" in report.warnings[1]
    assert not any(b"secret" in content for content in tiny.contents(out).values())


def test_a_link_is_read_by_its_own_name(tmp_path):
    pyarrow.parquet.write_table(pyarrow.table({"text": ["a"]}), tmp_path / "0a1b")
    (tmp_path / "a.parquet").symlink_to(tmp_path / "0a1b")
    assert list(read_documents(tmp_path / "a.parquet")) == ["a"]


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("a.parquet", b"PAR1 and no more", "Cannot read"),
        ("a.arrow", b"version https://git-lfs", "git lfs pull"),
        ("a.txt.gz", gzip.compress(WORDS.encode())[:-20], "Cannot read"),
        ("a.txt.gz", gzip.compress(b" \n" * 1000), "larger than the limit"),
        ("a.csv", b"id,text\n1,a, b\n", "line 2 is not valid CSV .3 cells"),
        ("a.csv", b'id,text\n1,"a\n2,b\n', "not valid CSV"),
        ("a.csv", b"text,text\na,b\n", "two columns"),
        ("a.csv", b"Export\n\nid,text\n1,a\n", "'Export' seems to be no column's name"),
        ("a.csv", b"Reviews,\nid,body\n1,a\n", "no column's name"),
        ("a.csv", b"Reviews\nnumber,body\n1,a\n", "'Reviews' seems to be no column's name"),
        ("a.csv", b"Messages\nid;body\n1;a\n", "'Messages' seems to be no column's name"),
        ("a.txt", b"version https://git-lfs", "git lfs pull"),
        ("a.pdf", PNG, "no text, image or audio"),
        ("a.jsonl", b'{"messages": [{"role": "user", "utterance": "a"}]}', "without 'role' or 'content'"),
        ("a.jsonl", b'{"messages": [{"role": "user", "content": [{"words": "a"}]}]}', "no text, image or audio"),
        ("a.csv", b"id,label\ndoc-0,very good\ndoc-1,bad\n", "only ids, labels and numbers"),
        ("a.csv", b"0,The first row is text too\n1,And so is this one\n", "Name the columns"),
        ("a.jsonl", b'{"messages": [{"role": "user", "content": "", "said": "a b"}]}', "without 'role' or 'content'"),
        ("a.jsonl", b'{"id": "a", "translation": {"en": "a b c", "de": "d e f"}}', "translation.en, translation.de"),
        ("a.csv", b"A first row of text.\nA second.\n", "no column's name"),
    ],
    ids=range(20),
)
def test_damaged_files(tmp_path, monkeypatch, name, content, message):
    monkeypatch.setattr(rows, "LARGEST_TEXT", 1000)
    (tmp_path / name).write_bytes(content)
    with pytest.raises(lowbit.InputError, match=message):
        read_documents(tmp_path / name)


LINES = [f'Row {i} says \u00e9, "this"\nand that.' for i in range(300)]
LARGE_FILES = {
    "a.jsonl": "".join(json.dumps({"text": line}) + "\r\n" for line in LINES),
    "a.json": json.dumps([{"text": line} for line in LINES], indent=1),
    "a.csv": "id,text\r\n" + "".join('1,"{}"\r\n'.format(line.replace('"', '""')) for line in LINES),
    "a.txt": "\r\n".join(LINES),
}


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
@pytest.mark.parametrize("name", LARGE_FILES)
def test_a_file_is_read_only_as_far_as_it_is_needed_and_any_cut_is_safe(tmp_path, monkeypatch, name, encoding):
    (tmp_path / name).write_bytes(LARGE_FILES[name].encode(encoding))
    asked, read = [], rows._read_bytes
    monkeypatch.setattr(rows, "_read_bytes", lambda path, most: asked.append(most) or read(path, most))
    for first in range(400, 440, 3):
        monkeypatch.setattr(rows, "_FIRST_BYTES", first)
        asked.clear()
        text = read_documents(tmp_path / name)
        assert max(asked) < 2000
        assert "".join(text) == "\n".join(LINES) if name == "a.txt" else list(text) == LINES


SENTENCES = ["The first of them all", "这是一个普通的中文句子", "And here is a third", "It's the 'last' one"]
BATCH = {"method": "POST", "url": "/v1/chat/completions", "body": {"model": "m", "messages": QA.messages}}


@pytest.mark.parametrize(
    ("records", "expected"),
    [
        ([{"id": f"doc-{i}", "data": {"text": text}} for i, text in enumerate(SENTENCES)], SENTENCES),
        ([{"key": f"a-{i}", "text": None, "body": text} for i, text in enumerate(SENTENCES)], SENTENCES),
        ([{"mood": "not so good", "sentence": text} for text in ["1984", "", *SENTENCES]], ["1984", *SENTENCES]),
        ([{"custom_id": f"request-{i}"} | BATCH for i in range(2)], [QA, QA]),
        ([{"id": "a", "data": {"instruction": "q", "output": "a"}}], [QA]),
        ([{"id": "a", "lines": SENTENCES}], SENTENCES),
    ],
    ids=range(6),
)
def test_the_text_is_found_among_ids_and_labels(tmp_path, records, expected):
    for path in in_every_container(tmp_path, records):
        if path.name != "parts":  # each of its files has too few rows to judge by
            assert list(read_documents(path)) == expected, path


def test_a_nested_column_is_chosen_by_its_dotted_name(tmp_path):
    for path in in_every_container(tmp_path, [{"id": "a", "translation": {"en": "one", "de": "eins"}}]):
        assert list(read_documents(path, column="translation.de")) == ["eins"], path
    (tmp_path / "a.txt").write_text("id,body\n1,a")
    with pytest.raises(lowbit.InputError, match="has no columns"):
        read_documents(tmp_path / "a.txt", column="body")


def test_binary_columns_are_text_or_images(tmp_path):
    table = {"id": [*"abcd"], "content": [text.encode() for text in SENTENCES], "picture": [PNG] * 4}
    pyarrow.parquet.write_table(pyarrow.table(table), tmp_path / "a.parquet")
    assert [chat.media[0].content for chat in read_documents(tmp_path / "a.parquet")] == [PNG] * 4
    assert list(read_documents(tmp_path / "a.parquet", column="content")) == SENTENCES


def test_a_short_row_has_empty_cells(tmp_path):
    (tmp_path / "a.csv").write_text("label,sentence\nneg\n" + "".join(f"pos,{text}\n" for text in SENTENCES))
    assert list(read_documents(tmp_path / "a.csv")) == SENTENCES


def test_quotes_in_a_tsv_file_that_does_not_quote(tmp_path):
    texts = ['"Opened here', "between", 'closed here"', '"Yes," she said', '"never closed', "last"]
    (tmp_path / "a.tsv").write_text("id\ttext\n" + "".join(f"{i}\t{text}\n" for i, text in enumerate(texts)))
    assert list(read_documents(tmp_path / "a.tsv")) == texts


@pytest.mark.parametrize(
    ("files", "expected"),
    [
        ({"a.py": "import b", "b.c": "int c;", "notes.txt": "n", "requirements.txt": "r"}, ["import b", "int c;", "n"]),
        ({"a.jsonl": RECORD, "prepare.py": "pass", "NOTES.md": "n"}, [WORDS]),
        ({"train.jsonl": RECORD, "test.jsonl": RECORD, "CHANGELOG.md": "c", "urls.txt": "u"}, "--split: train, test"),
        ({"a.py": "import b" * 99, "config.json": "{}"}, "both tables .config.json. and other text .a.py"),
        ({"a.txt": WORDS, "0.mp4": PNG.decode("latin-1")}, "holds 0.mp4, which is no text, image or audio"),
    ],
    ids=range(5),
)
def test_which_files_of_a_folder_are_read(tmp_path, files, expected):
    for name, content in files.items():
        (tmp_path / name).write_text(content)
    if isinstance(expected, list):
        assert list(read_documents(tmp_path)) == expected
    else:
        with pytest.raises(lowbit.InputError, match=expected):
            read_documents(tmp_path)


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


def test_plain_text_needs_no_pyarrow(text, environment):
    code = "import sys; from lowbit.data.rows import read_rows; [*next(read_rows(sys.argv[1], None, None))[0]]"
    subprocess.run(
        [sys.executable, "-c", f"{code}; assert 'pyarrow' not in sys.modules", text], env=environment, check=True
    )


def test_a_hub_data_set_needs_its_extra_and_a_mistyped_file_is_none(monkeypatch):
    monkeypatch.setitem(sys.modules, "datasets", None)
    with pytest.raises(lowbit.InputError, match=r"lowbit\[datasets\]"):
        read_documents("lab/stories")
    with pytest.raises(lowbit.InputError, match="No such file"):
        read_documents("lab/stories.jsonl")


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
