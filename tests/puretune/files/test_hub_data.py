"""Hub datasets by name, through the real client and a local server. `datasets` says which files make a split."""

import gzip
import io
import json
import sys
from pathlib import Path

import huggingface_hub.hf_api
import kit
import kit_hub
import pyarrow.parquet
import pytest
from kit_data import read_texts

from puretune import files
from safeio import UserError

ROW = '{"q": "cat", "a": "dog"}\n'
SET = "hf://datasets/owner/set"
CARD = """---
license: mit
configs:
- config_name: main
  data_files:
  - split: train
    path: main/train-*
  - split: test
    path: [main/test-*, extra/**]
- config_name: 2024
  data_files: "years/*.jsonl"
- config_name: by_folder
  data_dir: more
---
# A card
"""
WITH_CARD = ["main/train-0.jsonl", "main/train-1.jsonl", "main/test-0.jsonl", "extra/a/b.jsonl", "extra/.c.jsonl"]
WITH_CARD += ["years/a.jsonl", "years/old/b.jsonl", "more/train.jsonl", "more/dev.jsonl"]


@pytest.fixture
def hub(monkeypatch, tmp_path):
    with kit_hub.serving(monkeypatch, tmp_path) as server:
        yield server


def found(address, for_validation=False):
    return [file.name.removeprefix(f"{SET}/") for file in files.find([address], for_validation)]


def repository(paths, card=None):
    return {path: json.dumps({"q": path, "a": "dog"}) for path in paths} | ({"README.md": card} if card else {})


@pytest.mark.parametrize(
    ("paths", "card"),
    [
        (WITH_CARD, CARD),
        (["data/train_sft-00000-of-00002.jsonl", "data/train_sft-00001-of-00002-ab12.jsonl", "test.jsonl"], "# Hi"),
        (["x/training/a.jsonl", "my-val/b/c.jsonl", "eval2/d.jsonl", "train.jsonl", "contest/e.jsonl"], None),
        (["my_train.jsonl", "x/train2.json", "valid.jsonl", "latest.jsonl", "x.test.jsonl", "trainer.jsonl"], None),
        (["a.jsonl", "b/c.jsonl", "notes.txt", "__old/d.jsonl", ".e.jsonl", "config.json"], "---\na: 1\n---\n"),
    ],
    ids=["card", "shards", "folders", "files", "all"],
)
def test_each_split_has_the_files_that_datasets_gives_it(paths, card, hub, monkeypatch):
    import datasets

    monkeypatch.setattr(datasets.config, "HF_HUB_OFFLINE", True)
    content = repository(paths, card and card.replace("2024", "'2024'"))
    for path, text in content.items():
        Path("local", path).parent.mkdir(parents=True, exist_ok=True)
        Path("local", path).write_text(text)
    hub.push("owner/set", repository(paths, card))
    compared = 0
    for subset in datasets.get_dataset_config_names("local"):
        splits = datasets.load_dataset_builder("local", subset, cache_dir="cache").config.data_files
        for split, expected in splits.items():
            assert sorted(found(f"{SET}:{subset}:{split}")) == sorted(path.split("/local/")[1] for path in expected)
            compared += 1
        with pytest.raises(UserError, match=f"its splits are {', '.join(map(str, splits))}, and"):
            found(f"{SET}:{subset}:other")
    assert compared


def test_what_an_address_leaves_out(hub):
    hub.push("owner/set", repository(WITH_CARD, "\ufeff" + CARD.replace("\n", " \r\n")))
    assert found(f"{SET}:main") == ["main/train-0.jsonl", "main/train-1.jsonl"]
    assert sorted(hub.downloads) == ["README.md", "main/train-0.jsonl", "main/train-1.jsonl"]
    assert found(f"{SET}:main", for_validation=True) == ["main/test-0.jsonl", "extra/a/b.jsonl"]
    assert found(f"{SET}:by_folder", for_validation=True) == ["more/dev.jsonl"]
    with pytest.raises(UserError, match="no split validation or test; its splits are train"):
        found(f"{SET}:2024", for_validation=True)
    for address in (SET, f"{SET}:train"):
        with pytest.raises(UserError, match="its subsets are main, 2024, by_folder"):
            found(address)
    hub.push("owner/set", repository(WITH_CARD, CARD.replace("data_dir", "default: true\n  data_dir")))
    assert found(SET) == ["more/train.jsonl"] and found(f"{SET}:validation") == ["more/dev.jsonl"]


def test_a_split_has_each_file_once_in_the_order_of_their_names(hub):
    paths = ["a_train.jsonl", "train_training.jsonl", "training.jsonl", "z-train.jsonl"]
    hub.push("owner/set", repository([*reversed(paths), "train/prepare.py"]))
    assert found(SET) == paths


def test_only_a_split_needs_datasets_and_a_gzipped_file_is_unpacked(hub, monkeypatch):
    hub.push("owner/set", {"train.jsonl.gz": gzip.compress(ROW.encode())})
    assert read_texts(SET) == [("cat", "dog")]
    monkeypatch.setitem(sys.modules, "datasets.data_files", None)
    assert read_texts(f"{SET}/train.jsonl.gz") == [("cat", "dog")]
    with pytest.raises(UserError, match="pip install 'datasets"):
        found(SET)


@pytest.mark.parametrize("pattern", ["{here}/*.jsonl", "file://{here}/*.jsonl", "*::file://{here}/a.jsonl", "{url}/a*"])
def test_a_readme_can_list_only_files_of_its_repository(pattern, hub):
    Path("a.jsonl").write_text(ROW)
    listed = json.dumps(pattern.format(here=Path.cwd(), url=f"{hub.url}/datasets/owner/set/resolve/main"))
    hub.push("owner/set", repository(["a.jsonl"], f"---\nconfigs:\n- {{config_name: a, data_files: {listed}}}\n---\n"))
    with pytest.raises(UserError, match=r"that split has no \.jsonl|in place of a path"):
        found(SET)
    assert hub.downloads == ["README.md"]


def test_revisions_new_commits_and_the_cache(hub, monkeypatch, capsys):
    def text(address):
        return files.find([address])[0].path.read_text()

    first = hub.push("owner/set", {"train.txt": "one"})
    assert text(SET) == "one" and f"owner/set@{first}:default:train" in capsys.readouterr().out
    hub.push("owner/set", {"train.txt": "two"})
    hub.push("owner/set", {"train.txt": "three"}, branch="v3")
    assert [text(SET), text(f"{SET}@{first}:train"), text(f"{SET}@v3")] == ["two", "one", "three"]
    assert text(f"{SET}@v3/train.txt") == "three" and len(hub.downloads) == 3
    hub.is_down = True
    assert text(SET) == "two" and "read from the cache" in capsys.readouterr().err
    hub.is_down = False
    monkeypatch.setattr(huggingface_hub.constants, "HF_HUB_OFFLINE", True)
    assert text(f"{SET}@v3") == "three"
    with pytest.raises(UserError, match="not in the cache"):
        text(f"{SET}@v4")


@pytest.mark.parametrize(
    ("address", "content", "cause"),
    [
        ("hf://datasets/owner/other", {}, "no such dataset.*HF_TOKEN"),
        (f"{SET}@v9", {}, "no such branch"),
        (f"{SET}/train", {}, "no such file.*SUBSET:SPLIT"),
        (f"{SET}:a:b:c", {}, "expected hf://datasets/OWNER/NAME"),
        ("hf://datasets/gsm8k", {}, "expected hf://datasets/OWNER/NAME"),
        ("owner/set", {}, "is written hf://datasets/owner/set"),
        (SET, {"set.py": "raise SystemExit", "train.jsonl": ROW}, "set.py, which is never run"),
        (SET, {"data/a-b-00000-of-00001.jsonl": ROW}, "cannot tell its splits, so name its files"),
        (SET, {"a.png": "x"}, "no .jsonl"),
        (SET, {"a.jsonl": ROW, "b.jsonl.zst": "x"}, "b.jsonl.zst is packed"),
        (SET, {"README.md": "---\nconfigs: [\n---\n"}, "not valid YAML"),
        (SET, {"README.md": "---\nconfigs: !!python/name:os.getcwd\n---\n"}, "not valid YAML"),
        (SET, {"README.md": "---\nconfigs: main\n---\n"}, "not a list of subsets"),
        (SET, {"README.md": "---\nconfigs:\n- {config_name: a, data_files: b.csv}\n---\n"}, "b.csv, which is not"),
        (SET, {"README.md": '---\nconfigs:\n- config_name: "a\\nb"\n- config_name: c\n---\n'}, r"are a\\nb, c"),
    ],
)
def test_what_cannot_be_read_is_explained(address, content, cause, hub):
    hub.push("owner/set", content)
    with pytest.raises(UserError, match=cause):
        found(address)
    assert "set.py" not in hub.downloads


def test_a_gated_dataset_needs_a_token(hub, monkeypatch):
    hub.push("owner/set", repository(["train.jsonl"]))
    hub.gated.add("owner/set")
    with pytest.raises(UserError, match=r"gated.*HF_TOKEN"):
        found(SET)
    monkeypatch.setenv("HF_TOKEN", "let-me-in")
    assert found(SET) == ["train.jsonl"]


def test_what_is_left_out_is_reported(hub, capsys):
    card = "---\nconfigs:\n- {config_name: a, skiprows: 2}\n---\n"
    hub.push("owner/set", repository(["train.jsonl", "train.csv"], card))
    assert found(SET) == ["train.jsonl"]
    warnings = capsys.readouterr().err
    assert "sets skiprows" in warnings and "such as train.csv" in warnings


@pytest.mark.slow
def test_a_mixture_on_two_processes_equals_one_on_local_files_and_resumes_with_the_hub_down(hub, flags):
    def parquet(path):
        pyarrow.parquet.write_table(pyarrow.Table.from_pylist(kit.lines(path)), stream := io.BytesIO())
        return stream.getvalue()

    shards = {"train": "train.jsonl", "test": "val.jsonl"}
    hub.push("owner/set", {f"data/{split}-00000-of-00001.parquet": parquet(path) for split, path in shards.items()})
    flags += ["--data.repeats", 0.7, 1.5, "--epochs", 2]
    kit.run(*flags, "--data.train", "set=train.jsonl", kit.write_rows("more.jsonl", 3, seed=2), "--out", "local")
    flags += ["--data.train", SET, "more.jsonl", "--data.val", SET]
    kit.cli(*flags, "--hooks", kit.write_hook("return hooks.Request.SUSPEND if event.step == 4 else None"), ranks=2)
    hub.is_down = True
    assert kit.run(*flags).step == 6
    for name in ("train/loss", "train/set/loss", "train/more/loss", "val/loss", "val/token_accuracy"):
        assert kit.curve("run", name) == pytest.approx(kit.curve("local", name), rel=1e-4) != {}
    assert kit.lines("run/preview.jsonl")[0]["file"] == f"{SET}/data/train-00000-of-00001.parquet"
