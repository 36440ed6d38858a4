"""A run resumes exactly, also after damage, and another run is never taken for it."""

import json
import shutil
import subprocess
import sys
from pathlib import Path

import kit
import pytest
import torch
from kit_models import edit_weights, edited
from kit_runs import CHECKPOINTS

import export
import grad
import sample
from hooks import Request
from safeio import RunError, UserError


def edit_json(path, **changes):
    Path(path).write_text(json.dumps(json.loads(Path(path).read_text()) | changes))


# Telling runs apart


def test_a_change_anywhere_in_the_base_is_noticed(flags, models):
    flags += ["--model.source", edited(models()), "--lora.rank", 2]
    kit.run(*flags, hooks=[kit.at(1, Request.SUSPEND)])
    edit_weights("edited", lambda weights: weights["model.embed_tokens.weight"][299, 31].add_(1e-6))
    for dry in (["--dryrun"], []):
        with pytest.raises(UserError, match="model: was sha256"):
            kit.run(*flags, *dry)
    with pytest.raises(UserError, match="which has changed"):
        export.run(CHECKPOINTS / "step_1", Path("out"))


def test_rows_that_read_differently_are_refused_with_a_way_on(flags):
    kit.run(*flags, "--ckpt.every-steps", 1, hooks=[kit.at(1, Request.SUSPEND)])
    kit.write_rows("train.jsonl", 10, seed=4)
    with pytest.raises(UserError, match=r"read some of their rows differently.*--ckpt\.accept-new-data"):
        kit.run(*flags)
    with pytest.raises(UserError, match="--seed: was"):
        kit.run(*flags, "--ckpt.accept-new-data", "--seed", 1)
    kit.run(*flags, "--ckpt.accept-new-data", hooks=[kit.at(2, Request.SUSPEND)])
    assert kit.run(*flags).step == 3


# Damage


def cut(path):
    Path(path).write_bytes(Path(path).read_bytes()[: Path(path).stat().st_size // 2 + 3])


HARMS = {
    "step": lambda: edit_json(CHECKPOINTS / "step_2/info.json", step=1),
    "score": lambda: edit_json(CHECKPOINTS / "step_2/info.json", metrics={"val/loss": 0.0}),
    "older identity": lambda: edit_json(CHECKPOINTS / "step_1/info.json", identity={"model": "x"}),
    "older version": lambda: edit_json(CHECKPOINTS / "step_1/info.json", format_version=9),
    "older metrics": lambda: edit_json(CHECKPOINTS / "step_1/info.json", metrics=[1]),
    "launch.json": lambda: cut("run/launch.json"),
    "config.toml": lambda: cut("run/config.toml"),
    "empty config.toml": lambda: Path("run/config.toml").write_text(""),
}


@pytest.mark.parametrize("harm", HARMS)
def test_damage_is_set_aside_and_said(harm, flags, capsys):
    Path("dated.jinja").write_text("{{ strftime_now('%Y') }}" + kit.CHATML)
    flags += ["--ckpt.every-steps", 1, "--data.template", "dated.jinja"]
    kit.run(*flags, "--data.date", "2001-02-03", "--out", "whole")
    kit.run(*flags, "--data.date", "2001-02-03", hooks=[kit.at(2, Request.SUSPEND)])
    HARMS[harm]()
    kit.run(*flags)
    assert "is damaged" in capsys.readouterr().err and len(list(Path("run").rglob("*damaged_*"))) == 1
    kit.assert_identical("run", "whole")


def test_a_changed_step_is_not_believed_in_format_version_1(capsys):
    shutil.copytree(kit.ROOT / "tests/fixtures/v1", ".", dirs_exist_ok=True, symlinks=True)
    edit_json(CHECKPOINTS / "step_2/info.json", step=3)
    kit.run("--config", "run/config.toml")
    assert "step_2 is damaged" in capsys.readouterr().err and list(kit.curve("run")) == [1, 2, 3, 4]


@pytest.mark.parametrize("name", ["export/model.safetensors", "export/puretune.json", "adapter/adapter_config.json"])
def test_a_damaged_export_is_written_again(name, flags, capsys):
    kit.run(*flags, "--lora.rank", 2)
    whole = Path("run", name).read_bytes()
    Path("run/export/card.md").write_text("mine")
    cut(Path("run", name))
    kit.run(*flags, "--lora.rank", 2)
    assert "will be written again" in capsys.readouterr().err
    assert Path("run", name).read_bytes() == whole and Path("run/export/card.md").exists()


def test_a_failed_write_says_what_is_safe(flags):
    limit = "import resource\nif event.step == 2: resource.setrlimit(resource.RLIMIT_FSIZE, (200_000, 200_000))"
    done = kit.cli(*flags, "--ckpt.every-steps", 1, "--hooks", kit.write_hook(limit), status=1)
    assert "too large" in done.stderr and "step_1 are untouched" in done.stderr and "Traceback" not in done.stderr


def test_a_second_launch_leaves_a_live_runs_base_alone_and_a_bare_loss_notices_a_moved_source(flags):
    def own(logprobs, batch):
        return grad.token_loss(logprobs, batch)

    def launch_again():
        Path("source").unlink()
        Path("source").symlink_to("A/checkpoints/step_3")
        before = kit.snapshot("run/base")
        with pytest.raises(UserError, match="another run is using"):
            kit.run(*flags, loss=own)
        assert kit.snapshot("run/base") == before
        return Request.SUSPEND

    kit.run(*flags, "--out", "A", "--ckpt.every-steps", 1, "--ckpt.keep-top-k", -1)
    Path("source").symlink_to("A/checkpoints/step_1")
    flags += ["--model.source", "source"]
    kit.run(*flags, loss=own, hooks=[kit.at(1, launch_again)])
    with pytest.raises(UserError, match=r"resume with --model\.source run/base"):
        kit.run(*flags, loss=own)
    assert kit.run(*flags, "--model.source", "run/base", loss=own).step == 3


@pytest.mark.parametrize("options", [[], ["--lora.rank", 2]], ids=str)
def test_a_resumed_run_ends_bit_identical(options, flags, capsys):
    flags += [*options, "--epochs", 3, "--optim.warmup-epochs", 0.5, "--val.at-start"]
    kit.run(*flags, "--out", "whole")
    events = []
    for step in (2, 3, 7, 99):
        kit.run(*flags, hooks=[kit.at(step, Request.SUSPEND), events.append])
    kit.assert_identical("run", "whole")
    assert kit.curve("run", "val/loss") == kit.curve("whole", "val/loss")
    assert [(e.step, e.resumed_from) for e in events if e.name == "checkpoint_loaded"] == [(2, 2), (3, 3), (7, 7)]
    before = kit.snapshot("run")
    assert kit.run(*flags).step == 9 and kit.snapshot("run") == before and "already finished" in capsys.readouterr().out
    assert kit.run(*flags, "--epochs", 4).step == 12 and "new schedule" in capsys.readouterr().out


def test_another_run_in_the_same_folder_is_refused_untouched(flags, models):
    kit.run(*flags, hooks=[kit.at(1, Request.SUSPEND)])
    before, other = kit.snapshot("run"), kit.write_rows("other.jsonl", 10, seed=9)
    changes = {"model": ["--model.source", models("qwen3")], r"data \(train\)": ["--data.train", other]}
    for what, change in (changes | {"--batch-size": ["--batch-size", 3], "--lora.rank": ["--lora.rank", 1]}).items():
        with pytest.raises(UserError, match=f"{what}: was"):
            kit.run(*flags, *change)
    kit.run(*flags, "--dryrun")
    assert kit.snapshot("run") == before
    Path("mine/export").mkdir(parents=True)
    Path("mine/export/thesis.txt").touch()
    with pytest.raises(UserError, match="did not write it"):
        kit.run(*flags, "--out", "mine")


@pytest.mark.slow
def test_a_second_live_run_is_refused(flags):
    seen = []
    kit.run(*flags, hooks=[kit.at(1, lambda: seen.append(kit.cli(*flags, status=2).stderr))])
    assert "another run is using run" in seen[0]


@pytest.mark.slow
def test_sigkill_at_seeded_moments_ends_bit_identical():
    command = [sys.executable, kit.ROOT / "bench/kills.py", "--kills", "6", "--signals", "0"]
    done = subprocess.run(command, capture_output=True, text=True)
    assert done.returncode == 0 and "6 of 6" in done.stdout, done.stdout + done.stderr


def test_a_run_folder_of_format_version_1_resumes():
    """tests/fixtures/v1 was written by format version 1. Never write it again."""
    shutil.copytree(kit.ROOT / "tests/fixtures/v1", ".", dirs_exist_ok=True, symlinks=True)
    expected = json.loads(Path("expected.json").read_text())
    sample.run("run/checkpoints/best", "a", max_new_tokens=2)
    assert kit.run("--config", "run/config.toml").step == 4
    assert list(kit.curve("run").values()) == pytest.approx(expected, rel=1e-4)
    info = CHECKPOINTS / "step_4/info.json"
    info.write_text(json.dumps(json.loads(info.read_text()) | {"format_version": 99}))
    with pytest.raises(UserError, match="newer puretune"):
        kit.run("--config", "run/config.toml")


def test_an_export_without_its_checkpoints_is_not_trained_over(flags):
    kit.run(*flags)
    shutil.rmtree(CHECKPOINTS)
    assert kit.run(*flags) is None
    with pytest.raises(UserError, match="no checkpoint to go on from"):
        kit.run(*flags, "--epochs", 2)


def test_extending_a_run_keeps_the_users_files_in_the_export_and_says_what_changed(flags, capsys):
    kit.run(*flags)
    Path("run/export/card.md").write_text("mine")
    kit.run(*flags, "--epochs", 3, "--optim.lr", 0.5, hooks=[kit.at(5, Request.SUSPEND)])
    assert "--epochs was 1, and is now 3; --optim.lr was 0.01, and is now 0.5" in capsys.readouterr().out
    with pytest.raises(UserError, match="already past"):
        kit.run(*flags, "--max-steps", 4)
    kit.run(*flags, "--epochs", 3)
    assert Path("run/export/card.md").read_text() == "mine"


def test_randomness_in_a_users_loss_follows_from_seed_and_step(flags):
    def noisy(logprobs, batch):
        return -(logprobs * torch.rand_like(logprobs)).sum(), len(logprobs), {}

    kit.run(*flags, "--out", "whole", loss=noisy)
    for step in (1, 99):
        kit.run(*flags, loss=noisy, hooks=[kit.at(step, Request.SUSPEND)])
    kit.assert_identical("run", "whole")


def test_a_folder_does_not_resume_under_another_loss(flags):
    def squared(logprobs, batch):
        return logprobs.square().sum(), len(logprobs), {}

    kit.run(*flags, hooks=[kit.at(1, Request.SUSPEND)])
    with pytest.raises(UserError, match="objective: was sft, now squared"):
        kit.run(*flags, loss=squared)


@pytest.mark.parametrize(
    ("change", "cause"),
    [
        (["--optim.lr", 0.5], "--optim.lr was 0.01, and is now 0.5"),
        (["--max-steps", 2], "It has 3 steps, and not 2"),
        (["--data.train", "val.jsonl", "--max-steps", 3, "--ckpt.accept-new-data"], "trained on other rows"),
        (["--data.val", "train.jsonl"], "val has other rows.*evaluate.py"),
    ],
)
def test_a_finished_run_that_is_asked_for_another_result_is_refused_untouched(change, cause, flags):
    kit.run(*flags)
    before = kit.snapshot("run")
    assert kit.run(*flags, "--micro-tokens", 50, "--log.every-steps", 2, "--max-steps", 3).step == 3
    with pytest.raises(UserError, match=f"(?s)nothing was trained as you now ask.*{cause}"):
        kit.run(*flags, *change)
    assert kit.snapshot("run") == before


@pytest.mark.filterwarnings("error::pytest.PytestUnhandledThreadExceptionWarning")
def test_a_run_whose_folder_is_deleted_says_so(flags):
    with pytest.raises(RunError, match="run was deleted or moved while the run was using it"):
        kit.run(*flags, "--log.tensorboard", hooks=[kit.at(2, lambda: shutil.rmtree("run"))])


def without_a_rate(flags):
    place = flags.index("--optim.lr")
    return [*flags[:place], *flags[place + 2 :], "--optim.schedule", "constant"]


def test_an_open_rate_depends_on_lora_and_a_stored_run_keeps_its_own(flags):
    kit.run(*without_a_rate(flags), "--out", "full", "--max-steps", 1)
    lora = [*without_a_rate(flags), "--lora.rank", 2]
    kit.run(*lora, "--out", "lora", "--max-steps", 1)
    assert kit.curve("lora", "train/lr")[1] > 5 * kit.curve("full", "train/lr")[1] == 5 * 5e-5
    kit.run(*lora, "--optim.lr", 5e-5, hooks=[kit.at(1, Request.SUSPEND)])  # as an earlier release would have begun it
    with open("run/config.toml", "a") as config:
        config.write("# a note\n")
    kit.run(*lora)
    assert list(kit.curve("run", "train/lr").values()) == [5e-5] * 3
