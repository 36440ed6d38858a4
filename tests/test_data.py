"""Counting rows, the cache, and the order of the rows."""

import json
import shutil
import threading
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import kit
import prepare._sets
import pytest
import transformers

import data
import hooks
import safeio
import train
from puretune import files
from pack import Tokens
from puretune.job import planning
from safeio import UserError


def counts(*flags, name="train"):
    kit.run(*flags, "--dryrun")
    return json.loads(Path("run/data.json").read_text())[name]


def pair(question, answer):
    return {"question": "猫" * question, "answer": "猫" * answer}


def test_every_row_is_kept_cut_or_dropped_and_counted(flags, capsys):
    kit.write_rows("mixed.jsonl", [pair(1, 1), pair(1, 99), pair(99, 1), pair(1, 0), {"oops": 1}])
    flags += ["--data.train", "mixed.jsonl", "--data.max-len", 40]
    with pytest.raises(UserError, match=r"mixed.jsonl:5: .*--data.skip-bad-rows"):
        counts(*flags)
    assert not Path("run").exists()
    flags += ["--data.skip-bad-rows"]
    found = counts(*flags)
    assert [found[key] for key in ("rows", "kept", "truncated", "dropped", "bad")] == [5, 2, 1, 3, 1]
    preview = kit.lines("run/preview.jsonl")
    assert [(entry["line"], len(entry["tokens"]) == 40) for entry in preview] == [(1, False), (2, True)]
    assert found["tokens"] == sum(len(e["tokens"]) for e in preview) and found["targets"] == sum(
        sum(e["trained"]) for e in preview
    )
    warnings = capsys.readouterr().err
    assert all(f"mixed.jsonl:{line}" in warnings for line in (2, 3, 4, 5))
    assert counts(*flags, "--data.overlong", "drop")["kept"] == 1
    with pytest.raises(UserError, match=r"no row is left.*--data.max-len"):
        counts(*flags, "--data.max-len", 4)


def test_the_cache_follows_content_tokenizer_template_and_options(flags, models):
    assert [counts(*flags)["cached"] for _ in range(2)] == [False, True]
    shutil.copy("train.jsonl", "moved.jsonl")
    assert counts(*flags, "--data.train", "moved.jsonl")["cached"]
    assert kit.lines("run/preview.jsonl")[0]["file"] == "moved.jsonl"
    Path("other.jinja").write_text("a" + kit.CHATML)
    kit.make_tokenizer(["<x>"]).save_pretrained(shutil.copytree(models(), "retokenized"))
    changes = [["--data.template", "other.jinja"], ["--data.train-on", "last"], ["--model.source", "retokenized"]]
    for change in [*changes, ["--data.no-cache"], ["--", "data.template_vars.x=1"]]:
        kit.run(*flags, "--dryrun", *change)
        assert not json.loads(Path("run/data.json").read_text())["train"]["cached"]
    assert not counts(*flags, "--data.val-cache", "False", name="val")["cached"]
    assert counts(*flags, "--data.no-cache", "--data.val-cache", "True", name="val")["cached"]
    Path("train.jsonl").write_text(Path("train.jsonl").read_text().replace("cat", "dog"))
    assert not counts(*flags)["cached"]


@pytest.mark.parametrize("victim", ["ids", "rows", "info.json"])
def test_a_damaged_cache_is_rebuilt(victim, flags):
    before = counts(*flags, "--data.cache-dir", "cache")
    for path in Path("cache").glob(f"*/{victim}"):
        path.write_bytes(b"\1" + path.read_bytes()[1:-1] + b"\1")
    assert counts(*flags, "--data.cache-dir", "cache") == before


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

    monkeypatch.setattr(safeio, "lock", announced_lock)
    with ThreadPoolExecutor(1) as pool:
        first = pool.submit(data.store, produce, ["a"], Path("cache"), "key")
        assert first_is_writing.wait(60)
        sets = [data.store(produce, ["a"], Path("cache"), "key"), first.result()]
    assert produced == [1] and all(dataset.column("line").tolist() == list(range(1, 2001)) for dataset in sets)


def test_the_cache_key_covers_the_code_of_the_whole_data_path():
    covered = set(prepare.sets._code_files(prepare.PAIRS))
    for name in ("files", "rows", "template", "vocab", "chat", "prepare"):
        assert covered > set((kit.ROOT / "puretune" / name).rglob("*.py")) != set()
    assert covered > {kit.ROOT / "data.py", kit.ROOT / "safeio.py"} and kit.ROOT / "model.py" not in covered


@pytest.mark.parametrize(("train", "out"), [("set", "set/run"), ("set", "set"), ("set/**/*.json*", "set/run")])
def test_a_run_does_not_read_itself_as_data(train, out, flags):
    Path("set/more").mkdir(parents=True)
    kit.write_rows("set/a.jsonl", 5)
    kit.write_rows("set/more/data.json", 5, seed=2)
    flags += ["--data.train", train, "--out", out, "--data.cache-dir", "set/cache"]
    kit.run(*flags, hooks=[kit.at(1, hooks.Request.SUSPEND)])
    assert kit.run(*flags).step == 3
    Path(out, "launch.json").write_text("damaged")
    assert [file.name for file in files.find([train])] == ["set/a.jsonl", "set/more/data.json"]
    assert len(files.find([f"{out}/metrics.jsonl"])) == 1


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


def test_validation_rows_that_are_also_trained_are_reported(flags, capsys):
    kit.write_rows("val.jsonl", [*kit.chat_rows(2, seed=5), kit.chat_rows(10)[4]])
    assert counts(*flags, name="val")["also_in_train"] == 1
    assert "val.jsonl:3" in capsys.readouterr().err


def test_a_templates_date_stays_as_it_was_when_the_run_began(flags):
    Path("dated.jinja").write_text("{{ strftime_now('%Y-%m-%d') }}" + kit.CHATML)
    flags += ["--data.template", "dated.jinja"]
    kit.run(*flags, "--data.date", "2001-02-03", hooks=[kit.at(1, hooks.Request.SUSPEND)])
    before = kit.lines("run/preview.jsonl")
    assert kit.run(*flags).step == 3 and kit.lines("run/preview.jsonl") == before


@pytest.mark.parametrize("place", ["tokenizer_config.json", "chat_template.json", "named"])
def test_the_template_is_found_wherever_the_folder_keeps_it(place, flags, models):
    folder = Path(shutil.copytree(models(), "model"))
    (folder / "chat_template.jinja").unlink()
    named = [
        {"name": "tool_use", "template": "tools\n" + kit.CHATML},
        {"name": "default", "template": "\nplain" + kit.CHATML},
    ]
    path = folder / ("tokenizer_config.json" if place == "named" else place)
    template = named if place == "named" else named[1]["template"]
    path.write_text(json.dumps((json.loads(path.read_text()) if path.exists() else {}) | {"chat_template": template}))
    rows = [
        kit.chat_rows(1)[0] | {"tools": tools} for tools in (None, [{"type": "function", "function": {"name": "f"}}])
    ]
    counts(*flags, "--model.source", folder, "--data.train", kit.write_rows("two.jsonl", rows))
    texts = [kit.make_tokenizer().decode(entry["tokens"]) for entry in kit.lines("run/preview.jsonl")]
    assert [text.partition("<")[0] for text in texts] == ["\nplain", "tools\n" if place == "named" else "\nplain"]


def test_the_export_carries_the_template_and_stop_token_that_were_trained(flags):
    Path("own.jinja").write_text(template := kit.CHATML.replace("<|im_end|>", "<s>"))
    kit.run(*flags, "--data.template", "own.jinja", "--max-steps", 1)
    assert transformers.AutoTokenizer.from_pretrained("run/export").chat_template == template
    assert kit.reference("run/export").generation_config.eos_token_id == [0, 2]


def test_a_column_that_is_left_out_is_reported(flags, capsys):
    kit.write_rows("train.jsonl", [{"id": 1, "question": "which", "choices": ["cat", "dog"], "answer": 1}])
    assert counts(*flags)["kept"] == 1 and "the column 'choices', which is not used" in capsys.readouterr().err


def test_an_empty_file_or_question_is_reported_and_any_terminal_can_show_the_preview(flags):
    Path("empty.csv").touch()
    kit.write_rows("train.jsonl", [pair(0, 1)])
    done = kit.cli(*flags, "--dryrun", "--data.train", "train.jsonl", "empty.csv", env={"PYTHONIOENCODING": "ascii"})
    assert "empty.csv gives no row" in done.stderr and "empty user turn" in done.stderr and "\\u732b" in done.stdout
