"""The cache of tokens, and the order of the rows."""

import json
import shutil
import threading
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import kit
import pytest
from kit_runs import dry_run_counts

import data
import safeio
import train
from pack import Tokens
from puretune.job import planning


def test_the_cache_follows_content_tokenizer_template_and_options(flags, models):
    assert [dry_run_counts(*flags)["cached"] for _ in range(2)] == [False, True]
    shutil.copy("train.jsonl", "moved.jsonl")
    assert dry_run_counts(*flags, "--data.train", "moved.jsonl")["cached"]
    assert kit.lines("run/preview.jsonl")[0]["file"] == "moved.jsonl"
    Path("other.jinja").write_text("a" + kit.CHATML)
    kit.make_tokenizer(["<x>"]).save_pretrained(shutil.copytree(models(), "retokenized"))
    changes = [["--data.template", "other.jinja"], ["--data.train-on", "last"], ["--model.source", "retokenized"]]
    for change in [*changes, ["--data.no-cache"], ["--", "data.template_vars.x=1"]]:
        kit.run(*flags, "--dryrun", *change)
        assert not json.loads(Path("run/data.json").read_text())["train"]["cached"]
    assert not dry_run_counts(*flags, "--data.val-cache", "False", name="val")["cached"]
    assert dry_run_counts(*flags, "--data.no-cache", "--data.val-cache", "True", name="val")["cached"]
    Path("train.jsonl").write_text(Path("train.jsonl").read_text().replace("cat", "dog"))
    assert not dry_run_counts(*flags)["cached"]


@pytest.mark.parametrize("victim", ["ids", "rows", "info.json"])
def test_a_damaged_cache_is_rebuilt(victim, flags):
    before = dry_run_counts(*flags, "--data.cache-dir", "cache")
    for path in Path("cache").glob(f"*/{victim}"):
        path.write_bytes(b"\1" + path.read_bytes()[1:-1] + b"\1")
    assert dry_run_counts(*flags, "--data.cache-dir", "cache") == before


def test_a_second_writer_waits_for_the_first_and_takes_its_entry(monkeypatch):
    first_is_writing, second_has_missed, produced = threading.Event(), threading.Event(), []
    lock = safeio.lock

    def announced_lock(path):
        if first_is_writing.is_set():
            second_has_missed.set()
        return lock(path)

    def produce(report):
        produced.append(1)
        yield data.Prepared([Tokens([1, 2], [False, True])], 0, 1, b"{}", False)
        first_is_writing.set()
        assert second_has_missed.wait(60)  # the entry stays half written until the other has looked for it
        for line in range(2, 2001):
            yield data.Prepared([Tokens([1, line], [False, True])], 0, line, b"{}", False)

    monkeypatch.setattr(data, "lock", announced_lock)
    with ThreadPoolExecutor(1) as pool:
        first = pool.submit(data.store, produce, ["a"], Path("cache"), "key")
        assert first_is_writing.wait(60)
        sets = [data.store(produce, ["a"], Path("cache"), "key"), first.result()]
    assert produced == [1] and all(dataset.column("line").tolist() == list(range(1, 2001)) for dataset in sets)


def test_each_row_comes_once_an_epoch_and_a_split_is_disjoint(flags):
    config = train.parse([*map(str, flags), "--data.val", "--data.val-fraction", "0.2"])
    sets = planning.plan(config).sets
    epochs = [
        [row.line for step in steps for row in data.batch_at(sets["train"], 3, 0, step)]
        for steps in ([1, 2, 3], [4, 5, 6])
    ]
    held_out = [row.line for row in data.batch_at(sets["val"], 99, None, 1)]
    assert sorted(epochs[0] + held_out) == sorted(epochs[1] + held_out) == list(range(1, 11))
    assert epochs[0] != epochs[1] and len(held_out) == 2
