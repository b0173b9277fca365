"""Rows as documents: which column holds the text, and the layouts of a chat."""

import json

import pyarrow
import pyarrow.parquet
import pytest

import lowbit
from data.files import CALL, PNG, SENTENCES, WORDS, in_every_container
from lowbit.data.records import Chat
from lowbit.data.text import read_documents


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


def test_an_ambiguous_column_is_asked_for(cli, talker, tmp_path):
    for path in in_every_container(tmp_path, [{"id": 1, "Title": "w5", "body": WORDS}]):
        with pytest.raises(lowbit.InputError, match=r"--column: title, body\."):
            read_documents(path)
        with pytest.raises(lowbit.InputError, match=r"no column 'bdy'.*title, body"):
            read_documents(path, column="bdy")
        assert list(read_documents(path, column="Body")) == [WORDS]
    result = cli("eval", talker, "--source", talker, "--text", tmp_path / "a.csv", "--column", "body", "--json")
    assert (result.json["context"], result.json["text"]) == (40, "a.csv, body")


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
