"""A few texts and chats, and writers that save records in each file format that lowbit reads."""

import csv
import gzip
import json

import datasets
import pyarrow
import pyarrow.feather
import pyarrow.parquet

import tiny

WORDS = tiny.as_words(tiny.random_ids(40))
RECORD, IDS = json.dumps({"text": WORDS}), tiny.random_ids(40).tolist()
PNG = b"\x89PNG\r\n\x1a\n\0\0\0\rIHDR"
CHAT = json.dumps({"messages": [{"role": "user", "content": WORDS}]})
CALL = {"type": "function", "function": {"name": "w20", "arguments": {"city": "w22"}}}
SENTENCES = ["The first of them all", "这是一个普通的中文句子", "And here is a third", "It's the 'last' one"]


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
