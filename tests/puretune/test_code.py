"""A cache's key covers the source files that decide its rows, and none of the training code."""

import subprocess
import sys
from pathlib import Path

import kit

from puretune import importing, prepare


def test_the_cache_key_covers_the_code_of_the_whole_data_path():
    covered = set(prepare.sets._code_files(prepare.PAIRS))
    for name in ("files", "rows", "template", "chat", "prepare", "images"):
        assert covered > set((kit.ROOT / "puretune" / name).rglob("*.py")) != set()
    assert covered > {kit.ROOT / "data.py", kit.ROOT / "safeio.py", kit.ROOT / "puretune/vocab.py"}


def test_an_edit_to_the_training_code_does_not_tokenize_again():
    covered = prepare.sets._code_files(prepare.PAIRS)
    assert {path.name for path in covered if path.parent == kit.ROOT} == {"data.py", "safeio.py"}
    assert {path.name for path in covered if path.parent.name in ("layers", "families")} == {"pictures.py"}


def test_the_same_files_are_covered_in_the_layout_of_a_wheel():
    def in_wheel(path):
        return Path("puretune", path.relative_to(kit.ROOT).as_posix().removeprefix("puretune/")).resolve()

    for name in ("puretune", *importing.TOP_LEVEL):
        for path in [*kit.ROOT.glob(f"{name}.py"), *kit.ROOT.glob(f"{name}/**/*.py")]:
            in_wheel(path).parent.mkdir(parents=True, exist_ok=True)
            in_wheel(path).write_bytes(importing.as_installed(path))
    program = "from puretune import prepare; print(*prepare.sets._code_files(prepare.PAIRS), sep='\\n')"
    printed = subprocess.run([sys.executable, "-c", program], capture_output=True, text=True, check=True).stdout
    expected = prepare.sets._code_files(prepare.PAIRS)
    assert set(map(Path, printed.splitlines())) == set(map(in_wheel, expected))
