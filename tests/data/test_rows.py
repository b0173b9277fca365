"""Files and folders as rows: formats, encodings, splits and damage."""

import gzip
import json
import subprocess
import sys

import datasets
import numpy
import pyarrow
import pyarrow.parquet
import pytest
import transformers
from hypothesis import assume, given
from hypothesis import strategies as st

import lowbit
import tiny
from data.files import CHAT, IDS, PNG, RECORD, SENTENCES, WORDS, in_every_container, write_csv
from lowbit.data import rows
from lowbit.data.rows import parsed_cell
from lowbit.data.text import read_documents, windows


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


def test_the_same_rows_give_the_same_weights_in_any_container(talker, tmp_path):
    texts = [f'{tiny.as_words(tiny.random_ids(50, i))} ,;"é"\nw5' for i in range(3)]
    containers = in_every_container(tmp_path / "data", [{"id": i, "body": text} for i, text in enumerate(texts)])
    recipe, found = {"quantize": {"method": "gptq"}, "calibration": {"samples": 4, "length": 32}}, set()
    for i, path in enumerate(containers):
        assert list(read_documents(path)) == texts
        lowbit.compress(talker, recipe, tmp_path / str(i), calibration=path, verify=False)
        found.add((tmp_path / str(i) / "model.safetensors").read_bytes())
    assert len(containers) == 13 and len(found) == 1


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


def test_the_splits_of_a_folder_are_never_mixed(tmp_path):
    splits = {name: datasets.Dataset.from_list([{"text": f"in {name}"}]) for name in ("train", "test")}
    datasets.DatasetDict(splits).save_to_disk(tmp_path)
    with pytest.raises(lowbit.InputError, match="--split: train, test"):
        read_documents(tmp_path)
    assert list(read_documents(tmp_path, split="test")) == ["in test"]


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
