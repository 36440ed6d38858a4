"""Files read alike, however people save them."""

import gzip
import json
from functools import partial
from pathlib import Path

import huggingface_hub
import pyarrow.parquet
import pytest
from kit_data import load, make, read_texts

from puretune import files, rows
from safeio import UserError

ASKED, SAID = {"role": "user", "content": "Q"}, {"role": "assistant", "content": "A"}
PAIRS = [("007", "NA"), ('Say "hi", é猫', "line one\nline; two")]
RECORDS = [{"question": q, "answer": a} for q, a in PAIRS]
CSV = 'question,answer\n007,NA\n"Say ""hi"", é猫","line one\nline; two"\n'
JSONL = "".join(json.dumps(record, ensure_ascii=False) + "\n" for record in RECORDS)
TEXTS = {
    "a.jsonl": JSONL,
    "lines.json": JSONL,
    "lines.txt": JSONL,
    "gaps.jsonl": "\n" + JSONL.replace("}\n", "}\n \n"),
    "array.json": json.dumps(RECORDS, indent=2),
    "array.jsonl": json.dumps(RECORDS),
    "pretty.jsonl": "\n".join(json.dumps(record, indent=2) for record in RECORDS),
    "wrapped.json": json.dumps({"version": 1, "data": RECORDS}),
    "a.csv": CSV,
    "title.csv": "My data, 2024\n\n" + CSV.replace("question,answer", " Question , ANSWER ") + ",\n\n",
    "semicolons.csv": 'sep=;\nQ;A;\n007;NA;\n"Say ""hi"", é猫";"line one\nline; two";\n',
    "a.tsv": 'q\ta\n007\tNA\nSay "hi", é猫\t"line one\nline; two"\n',
    "tabs.txt": 'q\ta\n007\tNA\nSay "hi", é猫\t"line one\nline; two"\n',
}
SAVES = {
    "plain": str.encode,
    "bom": lambda text: text.encode("utf-8-sig"),
    "utf16": lambda text: text.encode("utf-16"),
    "utf16 without bom": lambda text: text.encode("utf-16-be"),
    "crlf": lambda text: text.replace("\n", "\r\n").encode(),
    "cr": lambda text: text.replace("\n", "\r").encode(),
    "no final newline": lambda text: text.rstrip("\n").encode(),
    "gzip": lambda text: gzip.compress(text.encode()),
}


@pytest.mark.parametrize("save", SAVES)
@pytest.mark.parametrize("name", TEXTS)
def test_every_way_of_saving_reads_alike(name, save):
    path = Path(name + ".gz" * (save == "gzip"))
    path.write_bytes(SAVES[save](TEXTS[name]))
    assert read_texts(path) == PAIRS


def test_a_gzipped_file_without_gz_in_its_name_is_explained():
    Path("a.jsonl").write_bytes(gzip.compress(JSONL.encode()))
    with pytest.raises(UserError, match=r"a\.jsonl is gzipped; add \.gz"):
        read_texts("a.jsonl")


def test_raw_tsv_and_bare_lists_of_turns():
    Path("a.tsv").write_text('q\ta\n"Hi" he said\tok\n"open\tshut"\n')
    Path("a.jsonl").write_text(2 * (json.dumps([ASKED, SAID], sort_keys=True) + "\n"))
    assert read_texts("a.tsv", "a.jsonl") == [('"Hi" he said', "ok"), ('"open', 'shut"'), ("Q", "A"), ("Q", "A")]


def test_a_large_array_is_read_in_pieces_with_its_lines():
    Path("big.json").write_text(json.dumps([{"q": "x" * 999, "a": str(i)} for i in range(3000)], indent=1))
    found = list(files.read(files.find(["big.json"])[0], partial(rows.is_known, None)))
    assert [(line, record["a"]) for line, record in found] == [(2 + 4 * i, str(i)) for i in range(3000)]


def test_parquet_rows_keep_their_own_keys():
    tools = [[{"name": "f", "parameters": {key: 1}}] for key in "xy"]
    pyarrow.parquet.write_table(
        pyarrow.Table.from_pylist([r | {"tools": t} for r, t in zip(RECORDS, tools, strict=True)]), "a.parquet"
    )
    assert read_texts("a.parquet") == PAIRS
    assert [record["tools"] for _, record in files.read(files.find(["a.parquet"])[0], bool)] == tools


def test_folders_globs_own_columns_and_the_hub(monkeypatch):
    Path("set/more").mkdir(parents=True)
    for name, text in {"set/a.csv": CSV, "set/more/b.jsonl": JSONL, "set/README.md": "#", "set/._a.csv": "?"}.items():
        Path(name).write_text(text)
    assert read_texts("set") == PAIRS * 2 and read_texts("set/**/*.jsonl", "set/a.csv") == PAIRS * 2
    Path("own.csv").write_text(CSV.replace("question,answer", "Frage,Antwort"))
    assert read_texts("own.csv", fields=("frage", "Antwort")) == PAIRS
    calls = []
    monkeypatch.setattr(huggingface_hub, "hf_hub_download", lambda *a, **k: calls.append((a, k)) or "set/a.csv")
    assert read_texts("hf://datasets/owner/name@v2/data/a.csv") == PAIRS
    assert calls == [(("owner/name", "data/a.csv"), {"repo_type": "dataset", "revision": "v2"})]


def test_a_files_name_stays_text_in_messages():
    Path("set").mkdir()
    Path("set/a\nerror: \x1b[2J\udcff.jsonl").write_text("{")
    with pytest.raises(UserError) as caught:
        read_texts("set")
    assert str(caught.value).startswith(r"set/a\nerror: \x1b[2J\udcff.jsonl:1: invalid JSON")


def test_a_table_with_too_many_columns_is_refused():
    header = ",".join(["q", "a", *(f"c{i}" for i in range(40_000))])
    Path("a.csv").write_text(f"{header}\nQ,A\n")
    with pytest.raises(UserError, match=r"a.csv:1: 40,002 columns .*limit of 10,000"):
        load(make()[0], "a.csv")
