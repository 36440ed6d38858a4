"""From files to sets of tokens: rows are counted, large inputs go in pieces, and users may bring an encoding."""

import os
import tracemalloc
from functools import partial
from pathlib import Path

import kit
import kit_recipes
import numpy as np
import pytest
import transformers
from kit_data import Spy, load, make, stored
from kit_models import edited
from kit_runs import dry_run_counts, plan

import hooks
from puretune import files
from pack import Tokens
from puretune.template import decode, encode
from safeio import UserError


def pair(question, answer):
    return {"question": "猫" * question, "answer": "猫" * answer}


def test_every_row_is_kept_cut_or_dropped_and_counted(flags, capsys):
    kit.write_rows("mixed.jsonl", [pair(1, 1), pair(1, 99), pair(99, 1), pair(1, 0), {"oops": 1}])
    flags += ["--data.train", "mixed.jsonl", "--data.max-len", 40]
    with pytest.raises(UserError, match=r"mixed.jsonl:5: .*--data.skip-bad-rows"):
        dry_run_counts(*flags)
    assert not Path("run").exists()
    flags += ["--data.skip-bad-rows"]
    found = dry_run_counts(*flags)
    assert [found[key] for key in ("rows", "kept", "truncated", "dropped", "bad")] == [5, 2, 1, 3, 1]
    preview = kit.lines("run/preview.jsonl")
    assert [(entry["line"], len(entry["tokens"]) == 40) for entry in preview] == [(1, False), (2, True)]
    assert found["tokens"] == sum(len(e["tokens"]) for e in preview) and found["targets"] == sum(
        sum(e["trained"]) for e in preview
    )
    warnings = capsys.readouterr().err
    assert all(f"mixed.jsonl:{line}" in warnings for line in (2, 3, 4, 5))
    assert dry_run_counts(*flags, "--data.overlong", "drop")["kept"] == 1
    with pytest.raises(UserError, match=r"no row is left.*--data.max-len"):
        dry_run_counts(*flags, "--data.max-len", 4)


@pytest.mark.parametrize(("name", "text"), [("empty.jsonl", ""), ("header.csv", "question,answer\n")])
def test_a_file_without_rows_is_not_blamed_on_the_length(name, text, flags):
    Path(name).write_text(text)
    with pytest.raises(UserError, match=f"there are no rows in .*{name}$"):
        dry_run_counts(*flags, "--data.train", name)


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


def test_validation_rows_that_are_also_trained_are_reported(flags, capsys):
    kit.write_rows("val.jsonl", [*kit.chat_rows(2, seed=5), kit.chat_rows(10)[4]])
    assert dry_run_counts(*flags, name="val")["also_in_train"] == 1
    assert "val.jsonl:3" in capsys.readouterr().err


def test_the_export_carries_the_template_and_stop_token_that_were_trained(flags):
    Path("own.jinja").write_text(template := kit.CHATML.replace("<|im_end|>", "<s>"))
    kit.run(*flags, "--data.template", "own.jinja", "--max-steps", 1)
    assert transformers.AutoTokenizer.from_pretrained("run/export").chat_template == template
    assert kit.reference("run/export").generation_config.eos_token_id == [0, 2]


def test_a_column_that_is_left_out_is_reported(flags, capsys):
    kit.write_rows("train.jsonl", [{"id": 1, "question": "which", "topic": "pets", "answer": 1}])
    assert dry_run_counts(*flags)["kept"] == 1 and "the column 'topic', which is not used" in capsys.readouterr().err


@pytest.mark.slow
def test_an_empty_file_or_question_is_reported_and_any_terminal_can_show_the_preview(flags):
    Path("empty.csv").touch()
    kit.write_rows("train.jsonl", [pair(0, 1)])
    done = kit.cli(*flags, "--dryrun", "--data.train", "train.jsonl", "empty.csv", env={"PYTHONIOENCODING": "ascii"})
    assert "empty.csv gives no row" in done.stderr and "empty user turn" in done.stderr and "\\u732b" in done.stdout


@pytest.mark.slow
def test_a_document_is_never_held_whole():
    tokenizer, _ = make()
    peaks = []
    for lines in (7000, 27_000):
        Path("a.txt").write_text("🙂\n" + "sleeps quickly sleeps\n" * lines)
        tracemalloc.start()
        dataset = load(tokenizer, "a.txt", cache=False, max_len=64)
        peaks.append(tracemalloc.get_traced_memory()[1])
        tracemalloc.stop()
        assert stored(dataset)[-1].line > lines - 64
    assert peaks[1] < peaks[0] + 10**6  # the added text alone would take 1.8 MB


def test_what_is_tokenized_at_once_is_bounded_by_size():
    tokenizer, _ = make()
    spy = Spy(tokenizer.tokenizer)
    records = [{"q": "Q", "a": "sleeps " * 300_000}] + [{"q": "Q", "a": "sleeps " * 5000}] * 20
    dataset = load(tokenizer._replace(tokenizer=spy), records, max_len=64)
    assert dataset.column("cut").all() and max(spy.sizes) < 300_000 and sum(spy.sizes) < 900_000
    first, second = (row.sequences[0] for row in stored(dataset)[:2])
    assert first.ids.tolist() == second.ids.tolist() and first.trained.tolist() == second.trained.tolist()


@pytest.fixture(scope="module")
def both():
    return make()


@pytest.fixture
def tokenizer(both):
    return both[0]


def shout(tokenizer, record):
    ids = encode(tokenizer, record["text"].upper())
    return [Tokens(ids, [True] * len(ids))]


def test_a_users_encode_gets_plain_text_and_never_trains_a_first_token(tokenizer):
    text = "the cat runs\n" * 9
    Path("a.txt").write_text(text)
    for source, max_len in [("a.txt", 16), ([{"text": text}], 999)]:
        datasets = [load(tokenizer, source, shout, max_len=max_len) for _ in range(2)]
        sequences = [row.sequences[0] for row in stored(datasets[0])]
        assert decode(tokenizer, np.concatenate([ids[trained] for ids, trained in sequences])) == text.upper()[1:]
        assert not any(trained[0] for _, trained in sequences) and not datasets[1].cached


@pytest.mark.parametrize(
    ("result", "cause"),
    [
        (None, "list of Tokens"),
        (Tokens([1, 2], [0, 1]), "list of Tokens"),
        ([[1, 2, 3]], "list of Tokens"),
        ([Tokens([1, 2, 3], [0, 1])], "shape"),
        ([Tokens([1.5, 2], [0, 1])], "whole numbers"),
        ([Tokens([-100, 2], [0, 1])], "whole numbers"),
        ([Tokens([1, 2], [-100, 2])], "true and false"),
    ],
)
def test_what_a_users_encode_returns_is_checked(result, cause, tokenizer):
    with pytest.raises(UserError, match=f"rows.jsonl:1: encode .*{cause}"):
        load(tokenizer, [{"text": "a"}], lambda tokenizer, record: result)


def test_only_the_context_or_the_user_cuts_a_row_and_plain_text_comes_in_windows(flags, models):
    flags += ["--model.source", edited(models(), max_position_embeddings=4096), "--data.val"]
    kit.write_rows("train.jsonl", [{"q": "why", "a": "x" * length} for length in (3000, 5000)])
    Path("a.txt").write_text("x" * 5000)

    def longest(*more):
        return plan(*flags, *more).sets["train"].column("tokens").tolist()[:2]

    assert 3000 < longest()[0] < 3100 and longest()[1] == 4096 and longest("--data.max-len", 99) == [99, 99]
    flags += ["--data.train", "a.txt"]
    assert [longest(*more)[0] for more in ([], ["--data.max-len", 3000], ["--data.window", 64])] == [2048, 3000, 64]


def test_a_run_keeps_its_length_and_its_window(flags):
    Path("a.txt").write_text("x" * 200)
    flags += ["--data.train", "a.txt", "train.jsonl", "--max-steps", 2]
    kit.run(*flags, "--data.max-len", 40, hooks=[kit.at(1, hooks.Request.SUSPEND)])
    config = Path("run/config.toml")
    config.write_text(config.read_text().replace('window = "None"\n', ""))  # as earlier releases wrote it
    assert kit.run(*flags).step == 2


def readable_by_others(top):
    """The files with content that someone who is neither the owner nor in the group can get to."""
    paths = [path for path in Path(top).rglob("*") if path.is_file() and path.stat().st_size]
    return [path for path in paths if all(part.stat().st_mode & 0o004 for part in [path, *path.parents[:-1]])]


@pytest.mark.parametrize("cache", [[], ["--data.cache-dir", "home"]], ids=["usual", "named"])
def test_the_cache_is_private_and_a_run_is_as_private_as_its_data(cache, setups, request):
    request.addfinalizer(partial(os.umask, os.umask(0o022)))
    flags = [*setups["dpo"], *cache, "--max-steps", 1, "--log.conversations", 1]
    if not cache:
        Path("home/puretune").mkdir(parents=True)
        Path("home/puretune/earlier").write_text("rows")
    kit_recipes.run("dpo", *flags, "--out", "public")
    assert list(Path("home").rglob("references/*.json")) and not readable_by_others("home")
    assert Path("public/preview.jsonl") in readable_by_others("public")
    Path("pairs.jsonl").chmod(0o600)
    kit_recipes.run("dpo", *flags)
    for name in ("preview.jsonl", "conversations.jsonl", "export/model.safetensors"):
        assert Path("run", name).stat().st_mode & 0o077 == 0
    assert not readable_by_others("run") and os.umask(0o022) == 0o022
