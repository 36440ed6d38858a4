"""Nothing of the user's is lost: their files, their good checkpoints, or the steps that they have paid for."""

import http.server
import json
import math
import multiprocessing
import os
import pty
import shutil
import signal
import subprocess
import sys
import threading
import time
from pathlib import Path

import kit
import numpy as np
import peft
import pytest
import torch
import transformers
from safetensors.torch import load_file, save_file
from test_model import assert_same_logits, edited, load

import ckpt
import export
import grad
import hooks
import pack
import parallel
import train
from puretune import hf, launch
from hooks import Request
from puretune.job import planning
from safeio import UserError

CHECKPOINTS = Path("run/checkpoints")
OURS = ["data.json", "launch.json", "metrics.jsonl", "conversations.jsonl", "preview.jsonl", "wandb.json"]


def saved():
    return list(ckpt.find(CHECKPOINTS))


def edit_json(path, **changes):
    Path(path).write_text(json.dumps(json.loads(Path(path).read_text()) | changes))


def edit_weights(folder, change):
    weights = load_file(Path(folder, "model.safetensors"))
    change(weights)
    save_file(weights, Path(folder, "model.safetensors"))


# The user's files


@pytest.mark.parametrize("name", OURS)
@pytest.mark.parametrize("after_a_dry_run", [False, True])
def test_a_file_that_we_did_not_write_is_never_written_over(name, after_a_dry_run, flags):
    if after_a_dry_run:
        kit.run(*flags, "--out", ".", "--dryrun")
    Path(name).write_text(json.dumps(kit.chat_rows(1), indent=1) if "jsonl" in name else json.dumps(kit.chat_rows(1)))
    content = Path(name).read_bytes()
    for dry in (["--dryrun"], []):
        with pytest.raises(UserError, match="is in the way"):
            kit.run(*flags, "--out", ".", *dry)
    assert Path(name).read_bytes() == content


def test_another_tools_metrics_that_look_like_ours_are_left_alone(flags):
    Path("metrics.jsonl").write_text('{"step": 1, "train/loss": 2.0}\n')
    with pytest.raises(UserError, match=r"metrics\.jsonl is in the way"):
        kit.run(*flags, "--out", ".")


@pytest.mark.parametrize("text", ["[tool]\nname = 'other'\n", "# mine\nepochs = 2\n", "format_version = 1\nseed = 0\n"])
def test_a_config_toml_of_the_users_stays_and_ours_goes_beside_it(text, flags):
    Path("config.toml").write_text(text)
    kit.run(*flags, "--out", ".", hooks=[kit.at(1, Request.SUSPEND)])
    assert kit.run("--config", "config.resolved.toml").step == 3 and Path("config.toml").read_text() == text


def test_a_run_inside_its_data_folder_resumes(flags):
    Path("D").mkdir()
    shutil.copy("train.jsonl", "D")
    flags += ["--data.train", "D", "--out", "D/run", "--log.conversations", 2]
    kit.run(*flags, hooks=[kit.at(1, Request.SUSPEND)])
    assert kit.run(*flags).step == 3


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


# Weights that are not finite


def spoil(event):
    if (event.name, event.step) == ("post_training_step", 2):
        event.state.params["model.norm.weight"][0] = math.inf


def test_a_spoiled_weight_is_not_saved_and_prunes_nothing(flags):
    with pytest.raises(FloatingPointError, match=r"step 2 is not saved.*model\.norm\.weight.*step_1 are untouched"):
        kit.run(*flags, "--ckpt.every-steps", 1, "--ckpt.keep-top-k", 0, hooks=[spoil])
    assert saved() == [1] and not Path("run/export").exists()


def test_an_epsilon_of_zero_ends_with_a_message(flags, models):
    done = kit.cli(*flags, "--model.source", models("mistral"), "--optim.eps", 0, "--max-steps", 1, status=1)
    assert "not finite" in done.stderr and "Traceback" not in done.stderr and not saved()


def test_a_float16_export_that_overflows_is_refused_and_can_be_made_again(flags, models):
    edit_weights(edited(models()), lambda weights: weights["model.embed_tokens.weight"][300].fill_(1e5))
    flags += ["--model.source", "edited", "--max-steps", 1]
    with pytest.raises(UserError, match=r"too large for float16.*--ckpt\.export-dtype"):
        kit.run(*flags, "--ckpt.export-dtype", "float16")
    assert saved() == [1] and not Path("run/export").exists()
    kit.run(*flags, "--ckpt.export-dtype", "bfloat16")
    assert all(weight.isfinite().all() for weight in kit.weights("run").values())


# Errors in validation

RAISING = ["--val.generate", 1, "--val.max-new-tokens", 2, "--val.every-steps", 2, "--val.reward"]


def test_a_reward_that_raises_costs_no_step_and_the_resume_validates(flags):
    Path("r.py").write_text("import os\ndef bad(reply, row): return 1 / os.path.exists('mended')")
    flags += [*RAISING, "r.py:bad"]
    with pytest.raises(ZeroDivisionError, match=r"r.py:bad failed on .*val.jsonl:1"):
        kit.run(*flags)
    assert saved() == [2]
    Path("mended").touch()
    kit.run(*flags)
    kit.run(*flags, "--out", "whole")
    kit.assert_identical("run", "whole")
    assert ckpt.read_info(CHECKPOINTS / "step_2")["metrics"]["val/loss"] == kit.curve("whole", "val/loss")[2]


def test_no_memory_for_generation_costs_no_step(flags, monkeypatch):
    monkeypatch.setattr("puretune.decoding.cache.Cache._places_for", lambda *given: 2**50)
    with pytest.raises(RuntimeError, match="Out of memory"):
        kit.run(*flags, "--val.generate", 1, "--val.every-steps", 2)
    assert saved() == [2]


def test_a_validation_error_on_one_sharded_rank_is_saved_by_all(flags):
    fail = "if (event.name, event.rank) == ('post_validation', 1): raise ValueError('only here')"
    done = kit.cli(*flags, "--val.every-steps", 2, "--shard", "--hooks", kit.write_hook(fail), ranks=2, status=1)
    assert "ValueError: only here" in done.stderr and saved() == [2] and not ckpt.damage(CHECKPOINTS / "step_2")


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


def test_a_models_digest_is_remembered_until_its_files_change(models, monkeypatch):
    monkeypatch.setattr(hf.fingerprints, "_WORTH_REMEMBERING", 0)
    monkeypatch.setattr(time, "time", lambda now=time.time: now() + 9)
    source = hf.open_source(hf.ModelConfig(str(edited(models()))))
    first, weights = hf.fingerprint(source), Path("edited/model.safetensors")
    assert (
        hf.fingerprint(source._replace(read=None)) == first == hf.fingerprint(hf.open_source(hf.ModelConfig("edited")))
    )
    before = weights.stat()
    time.sleep(0.02)
    with open(weights, "r+b") as file:
        file.seek(-4, os.SEEK_END)
        file.write(bytes(4))
    os.utime(weights, ns=(before.st_atime_ns, before.st_mtime_ns))
    assert hf.fingerprint(source) != first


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


def test_any_model_keeps_a_tower_and_buffers_and_starts_from_a_checkpoint(flags):
    sizes = {"hidden_size": 32, "intermediate_size": 32, "num_hidden_layers": 1, "num_attention_heads": 2}
    text = sizes | {"num_key_value_heads": 1, "head_dim": 16, "vocab_size": 301, "layer_types": ["full_attention"]}
    tower = {"depth": 1, "hidden_size": 16, "intermediate_size": 16, "num_heads": 2, "out_hidden_size": 32}
    config = transformers.AutoConfig.for_model("qwen3_5", text_config=text, vision_config=tower)
    transformers.AutoModelForImageTextToText.from_config(config).save_pretrained("source")
    kit.make_tokenizer().save_pretrained("source")
    edit_weights("source", lambda weights: weights.update({"mtp.scale": torch.tensor([0.3])}))
    any_model = launch.load_function(f"{kit.ROOT}/examples/any_model.py:transformers_model", "test")
    kit.run(*flags, "--model.source", "source", model=any_model)
    export.run(CHECKPOINTS / "best", Path("again/export"))
    kit.run(*flags, "--model.source", CHECKPOINTS / "best", "--out", "next", "--val.at-start", model=any_model)
    assert kit.curve("next", "val/loss")[0] == pytest.approx(kit.curve("run", "val/loss")[3], rel=1e-5)
    before = load_file("source/model.safetensors")
    for out in ("run", "again", "next"):
        after = kit.weights(out)
        assert after.keys() == before.keys()
        unchanged = {name for name in before if torch.equal(before[name], after[name])}
        assert unchanged == {name for name in before if "visual" in name or "mtp" in name}


# Signals


def start(*flags, hook, ranks=1, **how):
    """A run, once its hook has made the file `ready`."""
    command = kit.command(*flags, "--epochs", 9999, "--ckpt.every-epochs", 0, "--data.val", ranks=ranks)
    process = subprocess.Popen([*command, "--hooks", kit.write_hook(hook)], **how)
    wait_until(lambda: Path("ready").exists() or process.poll() is not None)
    return process


def wait_until(condition):
    deadline = time.monotonic() + 200
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.1)


READY = "if event.step == 3: pathlib.Path('ready').touch()\n"
ENDING = "if event.name == 'post_training': pathlib.Path(f'rank{event.rank}').write_text(event.outcome)\n"


def test_sigterm_in_a_long_step_saves_the_one_before_in_time_for_torchruns_kill(flags):
    flags += ["--shard", "--optim.schedule", "constant"]
    stuck = "if (event.name, event.step, event.rank) == ('pre_training_step', 3, 1):\n"
    stuck += "    pathlib.Path('ready').touch(), time.sleep(200)"
    with start(*flags, hook=stuck, ranks=2, env=os.environ | {"TORCH_ELASTIC_SHUTDOWN_TIMEOUT": "10"}) as torchrun:
        torchrun.terminate()
    assert saved() == [2] and not ckpt.damage(CHECKPOINTS / "step_2")
    for out in ("run", "alone"):
        kit.run(*flags, "--data.val", "--out", out)
    assert kit.curve("run") == pytest.approx(kit.curve("alone"), rel=1e-4)


def test_workers_save_and_leave_when_sigusr1_kills_torchrun(flags):
    with start(*flags, hook=READY + ENDING, ranks=2, stdout=subprocess.PIPE, text=True) as torchrun:
        torchrun.send_signal(signal.SIGUSR1)
        printed = torchrun.communicate(timeout=200)[0]  # the workers hold the pipe until they end
    assert "the same command resumes" in printed and saved() == [max(kit.curve("run"))]
    assert [Path(f"rank{rank}").read_text() for rank in (0, 1)] == ["stopped"] * 2


def test_a_terminal_that_hangs_up_saves(flags):
    ours, theirs = pty.openpty()
    with start(*flags, hook=READY, stdout=theirs, stderr=theirs) as run:
        os.close(ours)
        run.send_signal(signal.SIGHUP)
    assert run.returncode == 0 and saved() == [max(kit.curve("run"))]


def test_terminating_a_forked_child_ends_the_child_alone(flags, monkeypatch):
    def with_a_time_limit():
        child = multiprocessing.get_context("fork").Process(target=time.sleep, args=[100])
        child.start()
        time.sleep(0.5)
        child.terminate()
        child.join()
        time.sleep(1)
        assert child.exitcode == -signal.SIGTERM

    monkeypatch.setattr("puretune.runs.sigterm._GRACE_SECONDS", 0)
    assert kit.run(*flags, hooks=[kit.at(1, with_a_time_limit)]).step == 3 and saved() == [3]


def test_sighup_stays_ignored_under_nohup(flags):
    before = signal.signal(signal.SIGHUP, signal.SIG_IGN)
    try:
        assert kit.run(*flags, hooks=[kit.at(1, lambda: os.kill(os.getpid(), signal.SIGHUP))]).step == 3
    finally:
        signal.signal(signal.SIGHUP, before)


# Hooks and users' functions


def test_a_first_token_that_is_marked_is_no_target():
    batch = pack.pack([pack.Row([pack.Tokens(np.array([5, 6, 7]), np.ones(3, bool))])])
    assert (batch["labels"].tolist(), batch["predictors"].tolist()) == ([6, 7], [0, 1])


@pytest.mark.parametrize("asked", [Request.VALIDATE, Request.STOP])
def test_a_request_at_checkpoint_saved_is_served_at_that_step(asked, flags):
    kit.run(*flags, hooks=[kit.at(1, Request.SAVE), kit.at(1, asked, "checkpoint_saved")])
    scores = kit.curve("run", "val/loss")
    assert list(scores) == ([1] if asked is Request.STOP else [1, 3])
    assert ckpt.read_info(CHECKPOINTS / "step_1")["metrics"]["val/loss"] == scores[1]


def test_a_hooks_metric_for_each_validation_batch_is_averaged_as_the_loss_is(flags):
    kit.run(*flags, hooks=[hooks.on(post_validation_step=lambda event: {"copy": event.metrics["val/loss"]})])
    assert kit.curve("run", "val/copy") == pytest.approx(kit.curve("run", "val/loss"))


def test_second_derivatives_are_right_or_raise(models):
    (net, params), ids = load(models()), np.arange(3, 12)
    batch, name = pack.pack([pack.Row([pack.Tokens(ids, np.arange(9) > 0)])]), "model.norm.weight"

    def curvature(loss):
        return torch.func.grad(lambda weight: torch.func.grad(loss)(weight).square().sum())(params[name])

    def ours(weight, keys={}):  # noqa: B006
        return -grad.compose(net.stages, params | {name: weight}, batch | keys).mean()

    def theirs(weight, model=kit.reference(models()), ids=torch.tensor(ids)[None]):  # noqa: B008
        return torch.func.functional_call(model, {name: weight}, ids, {"labels": ids}).loss

    torch.testing.assert_close(curvature(ours), curvature(theirs), rtol=1e-3, atol=1e-5)
    with pytest.raises(RuntimeError, match="no second derivative"):
        curvature(lambda weight: ours(weight, {"staged": True}))


# Model files, limits and causes


@pytest.mark.parametrize("settings", [{}, {"beta_fast": 8, "truncate": False, "mscale": 2, "mscale_all_dim": 1}])
def test_rope_scaling_beside_rope_parameters_is_used_and_exported(settings, flags, models):
    scaling = {"type": "yarn", "factor": 4.0, "original_max_position_embeddings": 128} | settings
    assert_same_logits(kit.reference(edited(models("qwen3"), rope_scaling=scaling)), "edited")
    kit.run(*flags, "--model.source", "edited", "--optim.lr", 0)
    assert_same_logits(kit.reference("run/export"), "edited")


def test_a_rope_base_that_transformers_would_drop_is_refused(models):
    with pytest.raises(UserError, match="rope_theta = 300"):
        load(edited(models(), rope_scaling={"type": "yarn", "factor": 2.0}))


def test_a_tied_head_is_compared_whole_and_may_be_the_only_copy(models):
    def store_head(weights):
        weights["lm_head.weight"] = weights["model.embed_tokens.weight"].clone()
        weights["lm_head.weight"][300] += 1

    edit_weights(edited(models()), store_head)
    with pytest.raises(UserError, match="they differ"):
        load("edited")
    edit_weights("edited", lambda weights: weights.pop("model.embed_tokens.weight"))
    assert_same_logits(kit.reference("edited"), "edited")


@pytest.mark.parametrize("value", ["7", [1], {"a": 1}, -3, 1e400, 10**12], ids=str)
def test_any_config_value_of_the_wrong_kind_is_a_users_error(value, models, flags):
    folder = edited(models("qwen2"))
    config = json.loads((folder / "config.json").read_text())
    refused = set()
    for key in config:
        (folder / "config.json").write_text(json.dumps(config | {key: value}))
        try:
            planning.plan(train.parse([*map(str, flags), "--model.source", "edited"]))
        except UserError:
            refused.add(key)
    assert refused >= {"num_hidden_layers", "hidden_size", "vocab_size", "rope_parameters", "tie_word_embeddings"}


def test_a_million_layers_are_refused_by_the_limit(models):
    with pytest.raises(UserError, match="the limit is 1,024"):
        load(edited(models(), num_hidden_layers=10**6))


def test_a_long_diff_is_redacted_and_stored_once(flags, monkeypatch):
    diff = "+" + "a.b-" * 60_000 + "\n+--" + "-" * 60_000 + "\n+my.token = 'swordfish1'"
    monkeypatch.setattr(launch.provenance, "_git", lambda *arguments: diff if "diff" in arguments else "")
    for step in (1, 2, 3):
        kit.run(*flags, hooks=[kit.at(step, Request.SUSPEND)])
    text = Path("run/launch.json").read_text()
    assert len(json.loads(text)["earlier"]) == 2 and len(text) < 1.1 * len(diff) and "swordfish" not in text


@pytest.mark.parametrize(("code", "cause"), [("GatedRepo", "is gated"), ("RepoNotFound", "private")])
def test_a_gated_or_private_model_names_the_token_and_the_licence(code, cause, flags):
    class Hub(http.server.BaseHTTPRequestHandler):
        def do_GET(self):
            self.send_response(401)
            self.send_header("X-Error-Code", code)
            self.end_headers()

    with http.server.HTTPServer(("127.0.0.1", 0), Hub) as server:
        threading.Thread(target=server.serve_forever).start()
        hub = {"HF_HOME": "empty", "HF_ENDPOINT": f"http://127.0.0.1:{server.server_port}"}
        try:
            stderr = kit.cli(*flags, "--model.source", "owner/model", status=2, env=hub).stderr
        finally:
            server.shutdown()
    assert cause in stderr and "HF_TOKEN" in stderr and "licence" in stderr


def test_a_gpu_that_cuda_cannot_start_says_how_to_use_the_cpu(monkeypatch):
    monkeypatch.setattr(torch.cuda, "device_count", lambda: 1)
    monkeypatch.setattr(torch.cuda, "is_available", lambda: False)
    with pytest.raises(UserError, match=r"driver is too old.*CUDA_VISIBLE_DEVICES"):
        parallel.find_world()
