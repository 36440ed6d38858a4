"""What an export holds, and that writing one loses nothing."""

import os
import shutil
import signal
import sys
from pathlib import Path

import kit
import peft
import pytest
from kit_docs import snippets
from kit_models import assert_same_logits, edit_weights, edited
from kit_runs import CHECKPOINTS, saved

import export
import sample
from hooks import Request
from safeio import UserError


def test_an_export_with_a_weight_of_ones_own_says_how_to_open_it(flags, capsys):
    code = snippets()["steer.py"]
    Path("steer.py").write_text(code)
    flags += ["--val.generate", 1, "--val.max-new-tokens", 4]
    assert "--build FILE.py:NAME" in kit.cli(*flags, script=Path("steer.py").resolve()).stdout
    evaluating = ["--model.source", "run/export", "--data.val", "val.jsonl", "--out", "scores"]
    assert "--build FILE.py:NAME" in kit.cli(*evaluating, script="evaluate.py", status=2).stderr
    kit.cli(*evaluating, "--build", "steer.py:steered", script="evaluate.py")
    assert kit.curve("scores", "val/loss")[0] == pytest.approx(kit.curve("run", "val/loss")[3], rel=1e-5)
    with pytest.raises(UserError, match=r"model\.steering.*--build FILE.py:NAME"):
        sample.run("run/export", "a")
    for folder in ("run/export", "run/checkpoints/best"):
        sample.run(folder, prompts="val.jsonl", out="answers.jsonl", max_new_tokens=4, build="steer.py:steered")
        assert kit.lines("answers.jsonl")[0]["reply"] == kit.lines("run/conversations.jsonl")[0]["reply"]


@pytest.mark.parametrize("moment", range(1, 5))
@pytest.mark.parametrize("how", ["kill", "interrupt"])
def test_the_users_files_in_the_export_outlive_any_moment_of_its_replacement(moment, how, flags):
    kit.run(*flags)
    Path("run/export/card.md").write_text("mine")
    if not (child := os.fork()):
        renames = []

        def strike(event, arguments):
            if event in ("os.rename", "shutil.rmtree") and "export" in Path(arguments[0]).name:
                renames.extend([1] * Path(arguments[0]).exists())
                if len(renames) == moment and Path(arguments[0]).exists():
                    signal.raise_signal(signal.SIGKILL) if how == "kill" else sys.exit()

        sys.addaudithook(strike)
        try:
            export.run(CHECKPOINTS / "step_3", Path("run/export"))
        finally:
            os._exit(0)
    os.waitpid(child, 0)
    assert how == "kill" or Path("run/export/card.md").exists()
    kit.run(*flags)
    assert Path("run/export/card.md").read_text() == "mine" and kit.weights("run")


def test_a_float16_export_that_overflows_is_refused_and_can_be_made_again(flags, models):
    edit_weights(edited(models()), lambda weights: weights["model.embed_tokens.weight"][300].fill_(1e5))
    flags += ["--model.source", "edited", "--max-steps", 1]
    with pytest.raises(UserError, match=r"too large for float16.*--ckpt\.export-dtype"):
        kit.run(*flags, "--ckpt.export-dtype", "float16")
    assert saved() == [1] and not Path("run/export").exists()
    kit.run(*flags, "--ckpt.export-dtype", "bfloat16")
    assert all(weight.isfinite().all() for weight in kit.weights("run").values())


def test_export_py_spares_a_checkpoints_base_and_names_only_what_it_wrote(flags, capsys):
    kit.run(*flags, "--max-steps", 1, "--out", "first")
    kit.run(*flags, "--max-steps", 1, "--model.source", "first/export", "--lora.rank", 2)
    before = kit.snapshot("first/export")
    with pytest.raises(UserError, match=r"would replace .* or its base"):
        export.run(CHECKPOINTS / "best", Path("first/export"))
    with pytest.raises(UserError, match="--ignore-history is for an adapter"):
        export.run(CHECKPOINTS / "best", Path("out"), ignore_history=True)
    assert kit.snapshot("first/export") == before

    export.run(CHECKPOINTS / "best", Path("out"))
    assert "out-adapter" in capsys.readouterr().out
    export.run(Path("first/checkpoints/best"), Path("out"))
    assert "out-adapter" not in capsys.readouterr().out


def test_an_edited_file_is_kept_although_the_new_export_has_none_of_its_name(flags, models):
    (edited(models()) / "merges.txt").write_text("#version: 0.2")
    kit.run(*flags, "--max-steps", 1, "--model.source", "edited", "--out", "first")
    kit.run(*flags, "--max-steps", 1)
    Path("first/export/merges.txt").write_text("mine")
    export.run(CHECKPOINTS / "best", Path("first/export"))
    assert [path.read_text() for path in Path("first/export").glob("merges.txt.edited-*")] == ["mine"]


# Second stages, and tensors that are only carried


def test_a_second_lora_stage_loads_in_peft_and_outlives_the_first(flags):
    kit.run(*flags, "--lora.rank", 2, "--out", "A")
    flags += ["--model.source", "A/checkpoints/best", "--lora.rank", 3]
    kit.run(*flags, "--out", "whole")
    kit.run(*flags, hooks=[kit.at(1, Request.SUSPEND)])
    shutil.rmtree("A")
    kit.run(*flags)
    kit.assert_identical("run", "whole")
    assert_same_logits(peft.AutoPeftModelForCausalLM.from_pretrained("run/adapter"), CHECKPOINTS / "best")
