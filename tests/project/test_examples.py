"""Each example, really run, and checked against the library that it mirrors."""

import http.server
import json
import os
import random
import re
import runpy
import signal
import subprocess
import sys
import threading
import time
import zipfile
from pathlib import Path

import kit
import kit_data
import numpy as np
import peft
import pytest
import torch
import transformers
from kit_models import PLAIN, edit_weights, from_the_hub, reference_steps
from kit_recipes import pairs
from kit_runs import CHECKPOINTS, saved
from PIL import Image, ImageDraw
from safetensors.torch import load_file

import ckpt
import export
import optim
import train
from puretune import launch
from hooks import Request
from safeio import UserError


def example(address):
    return launch.load_function(f"{kit.ROOT}/examples/{address}", "test")


@pytest.mark.slow
def test_any_transformers_model_trains_resumes_shards_and_exports(flags, models):
    flags += [*PLAIN, "--model.source", models("starcoder2"), "--optim.lr", 1e-3]
    with pytest.raises(UserError, match=r"any_model\.py"):
        kit.run(*flags)
    kit.run(*flags, model=example("any_model.py:transformers_model"), hooks=[kit.at(1, Request.SUSPEND)])
    kit.cli(*flags, "--shard", script="examples/any_model.py", ranks=2)
    model = kit.reference(models("starcoder2"))
    got = list(zip(kit.curve("run").values(), kit.curve("run", "train/grad_norm").values(), strict=True))
    np.testing.assert_allclose(got, reference_steps(model, kit.lines("run/preview.jsonl"), 4, 1e-3), rtol=1e-4)
    torch.testing.assert_close(kit.reference("run/export").state_dict(), model.state_dict(), rtol=1e-4, atol=1e-4)

    kit.run(*flags, "--out", "lora", "--lora.rank", 4, model=example("any_model.py:transformers_model"))
    ids, base = torch.arange(20)[None], kit.reference(models("starcoder2"))
    before, merged = base(ids).logits, kit.reference("lora/export")(ids).logits
    torch.testing.assert_close(
        peft.PeftModel.from_pretrained(base, "lora/adapter")(ids).logits, merged, rtol=1e-4, atol=1e-4
    )
    assert not torch.allclose(merged, before, atol=1e-2) and kit.curve("lora")[1] == pytest.approx(got[0][0])


def draw_pictures(name, count, seed):
    """A red or a blue disc, in both spellings of a row. Only the picture tells the answer."""
    rng, rows = random.Random(seed), []
    Path("pictures").mkdir(exist_ok=True)
    for i in range(count):
        colour, picture, file = ["red", "blue"][i // 2 % 2], Image.new("RGB", (64, 64), "white"), f"{name}{i}.png"
        ImageDraw.Draw(picture).circle((rng.randint(24, 40), rng.randint(24, 40)), rng.randint(20, 28), colour)
        picture.save(f"pictures/{file}")
        turns = [{"from": "human", "value": "<image>\nColour?"}, {"from": "gpt", "value": colour}]
        messages = [{"role": "user", "content": "<image>Colour?"}, {"role": "assistant", "content": colour}]
        rows.append({"image": file, "conversations": turns} if i % 2 else {"images": [file], "messages": messages})
    return kit.write_rows(f"{name}.jsonl", rows)


@pytest.mark.slow
def test_a_vision_model_learns_from_pictures():
    folder = from_the_hub("HuggingFaceTB/SmolVLM-256M-Instruct", weights=False)
    processor = transformers.AutoProcessor.from_pretrained(folder, image_seq_len=4)
    processor.image_processor.size = processor.image_processor.max_image_size = {"longest_edge": 32}
    small = {"hidden_size": 32, "intermediate_size": 32, "num_hidden_layers": 1, "num_attention_heads": 2}
    text = small | {"model_type": "llama", "vocab_size": 49280}
    config = transformers.Idefics3Config(
        vision_config=small | {"image_size": 32, "patch_size": 8},
        text_config=text,
        image_token_id=49190,
        pad_token_id=2,
    )
    torch.manual_seed(0)
    transformers.AutoModelForImageTextToText.from_config(config).save_pretrained("tiny")
    processor.save_pretrained("tiny")
    flags = [
        "--model.source",
        "tiny",
        "--data.train",
        draw_pictures("train", 8, 0),
        "--data.val",
        draw_pictures("val", 4, 1),
    ]
    flags += ["--out", "run", "--max-steps", "50", "--batch-size", "4", "--optim.lr", "0.02", "--log.no-tensorboard"]
    flags += [
        "--val.every-epochs",
        "0",
        "--ckpt.every-epochs",
        "0",
        "--",
        "custom.image_folder=pictures",
        "custom.tiles=false",
    ]
    example("images.py:run")(train.parse(flags))
    assert kit.curve("run", "val/loss")[50] < 0.15  # a model that cannot see gets ln(2) / 2 = 0.35 at best

    exported = transformers.AutoProcessor.from_pretrained("run/export")
    asked = [{"role": "user", "content": [{"type": "image"}, {"type": "text", "text": "Colour?"}]}]
    prompt = exported.apply_chat_template(asked, add_generation_prompt=True)
    inputs = exported(
        text=prompt, images=[Image.open("pictures/val2.png")], do_image_splitting=False, return_tensors="pt"
    )
    row, length = kit.lines("run/preview.jsonl")[1], inputs["input_ids"].shape[1]
    assert row["tokens"][:length] == inputs["input_ids"][0].tolist() and row["trained"] == [0] * length + [1, 1, 0]
    said = transformers.AutoModelForImageTextToText.from_pretrained("run/export").generate(**inputs, max_new_tokens=5)
    assert exported.decode(said[0, length:]) == " blue<end_of_utterance>"

    Path("pictures/train3.png").write_text("not a picture")
    with pytest.raises(UserError, match=r"train.jsonl:4: cannot read the image"):
        example("images.py:run")(train.parse(flags))
    Path("pictures/train0.png").unlink()
    with pytest.raises(UserError, match=r"train.jsonl:1: cannot read the image"):
        example("images.py:run")(train.parse(flags))


@pytest.mark.slow
def test_dpo_equals_trls_and_ranks_by_its_own_metric(flags, models):
    import datasets
    import trl

    pairs = [{"prompt": row["messages"][-2:-1], "chosen": row["messages"][-1:]} for row in kit.chat_rows(8)]
    pairs = [pair | {"rejected": [{"role": "assistant", "content": "why seven"}]} for pair in pairs]
    Path("plain.jinja").write_text(template := kit.CHATML.replace("<|im_end|>\\n", "<|im_end|>"))  # TRL trains that \n
    flags += [
        "--data.train",
        kit.write_rows("pairs.jsonl", pairs),
        "--data.val",
        "pairs.jsonl",
        "--data.template",
        "plain.jinja",
    ]
    flags += ["--data.no-shuffle", "--epochs", 2, "--optim.lr", 1e-3, "--optim.schedule", "constant"]
    kit.cli(
        *flags,
        "--ckpt.metric",
        "val:accuracy",
        "--ckpt.higher-is-better",
        "--",
        "custom.beta=0.2",
        script="examples/dpo.py",
        ranks=2,
    )
    options = {
        "per_device_train_batch_size": 4,
        "num_train_epochs": 2,
        "learning_rate": 1e-3,
        "lr_scheduler_type": "constant",
    }
    options |= {"train_sampling_strategy": "sequential", "logging_steps": 1, "report_to": "none", "save_strategy": "no"}
    peer = trl.DPOTrainer(
        kit.reference(models()),
        kit.reference(models()),
        trl.DPOConfig("trl", beta=0.2, bf16=False, use_cpu=True, **options),
        train_dataset=datasets.Dataset.from_list(pairs),
        processing_class=kit.make_tokenizer(template=template),
    )
    peer.train()
    for name in ("loss", "grad_norm"):
        expected = [line[name] for line in peer.state.log_history if "loss" in line]
        assert list(kit.curve("run", f"train/{name}").values()) == pytest.approx(expected, rel=1e-3)
    accuracy = kit.curve("run", "val/accuracy")
    assert ckpt.read_info(Path("run/checkpoints/best"))["metrics"]["val/accuracy"] == max(accuracy.values()) > 0.5
    assert kit.curve("run", "train/computed_tokens")[1] < 0.8 * kit.curve("run", "train/tokens")[1]


def test_muon_equals_torchs():
    torch.manual_seed(0)
    ours = {"a.layers.0.tall": torch.randn(24, 8), "a.layers.0.wide": torch.randn(8, 16), "embed": torch.randn(9, 8)}
    theirs = {name: torch.nn.Parameter(weight.clone()) for name, weight in ours.items()}
    *matrices, embedding = theirs.values()
    peers = [
        torch.optim.Muon(matrices, 0.1, weight_decay=0.1, adjust_lr_fn="match_rms_adamw"),
        torch.optim.AdamW([embedding], 0.1, weight_decay=0.1),
    ]
    init, update = example("muon.py:muon")(optim.OptimConfig(weight_decay=0.1))
    state = init(ours)
    for _ in range(4):
        for weight in theirs.values():
            weight.grad = torch.randn_like(weight)
        ours, state = update({name: weight.grad.clone() for name, weight in theirs.items()}, state, ours, 0.1)
        for peer in peers:
            peer.step()
    torch.testing.assert_close(ours, {name: weight.detach() for name, weight in theirs.items()})


@pytest.mark.slow
def test_muon_resumes_sharded(flags):
    flags += ["--optim.lr", 1e-3]
    muon = example("muon.py:muon")(optim.OptimConfig())
    kit.run(*flags, "--out", "whole", optimizer=muon)
    kit.run(*flags, optimizer=muon, hooks=[kit.at(1, Request.SUSPEND)])
    with pytest.raises(UserError, match="another optimizer"):
        kit.run(*flags)
    kit.cli(*flags, "--shard", script="examples/muon.py", ranks=2)
    assert kit.curve("run", "val/loss") == pytest.approx(kit.curve("whole", "val/loss"), rel=1e-3)


def test_row_gradients_find_a_planted_row(flags):
    rows = [{"question": f"why {word}", "answer": "the cat sleeps"} for word in kit.WORDS * 3]
    rows[17] = {"question": "why red", "answer": "seven blue dog"}
    flags += ["--data.train", kit.write_rows("planted.jsonl", rows), "--max-steps", 20]
    printed = kit.cli(*flags, script="examples/row_gradients.py").stdout
    first, second = kit.lines("run/row_gradients.jsonl")[:2]
    assert first["line"] == 18 and first["grad_norm"] > 2 * second["grad_norm"] and "planted.jsonl:18" in printed


def test_early_stopping_survives_a_resume(flags):
    flags += [
        "--epochs",
        9,
        "--val.every-steps",
        1,
        "--hooks",
        kit.ROOT / "examples/early_stop.py:hook",
        "--ckpt.metric",
        "val:x",
    ]

    def run(*hooks):
        return kit.run(
            *flags, hooks=[lambda e: {"x": abs(e.step - 2)} if e.name == "post_validation" else None, *hooks]
        )

    assert [run(kit.at(4, Request.SUSPEND)).step, run().step, run().step] == [4, 5, 5]


def test_the_scratch_text_is_what_its_generator_writes(capsys):
    runpy.run_path(str(kit.ROOT / "examples/tales.py"), run_name="__main__")
    assert capsys.readouterr().out == (kit.ROOT / "examples/demo/tales.txt").read_text()


def test_the_gsm8k_reward():
    reward, row = example("gsm8k_reward.py:reward"), {"answer": "2 * 600 = 1200\n#### 1,200"}
    replies = ["#### 1200 and then 5", "It is $1,200.00.", "1300-1200", "1200 or 7", "no idea", "#### -1200"]
    assert [reward(reply, row) for reply in replies] == [1, 1, 1, 0, 0, 0]


def test_the_tao_status_file(flags, monkeypatch):
    for name, value in {"TAO_API_JOB_ID": "job", "TAO_API_RESULTS_DIR": "results"}.items():
        monkeypatch.setenv(name, value)
    flags += ["--hooks", kit.ROOT / "examples/tao_status.py:hook"]
    kit.run(*flags, hooks=[kit.at(1, Request.SUSPEND)])
    with pytest.raises(ZeroDivisionError):
        kit.run(*flags, hooks=[kit.at(2, lambda: 1 / 0)])
    kit.run(*flags, hooks=[kit.at(3, {"odd": float("inf")}), example("tao_status.py:tao_status")("own.json")])
    lines = kit.lines("results/job/status.json")
    assert re.fullmatch(
        "STARTED (RUNNING ){2}STARTED FAILURE STARTED (RUNNING )+SUCCESS", " ".join(x["status"] for x in lines)
    )
    batch = ["validation_batch_start", "validation_batch_complete"]
    assert [x["phase"] for x in lines if "phase" in x] == ["validation_starting", *batch * 2, "validation_complete"]
    assert all(
        re.fullmatch(
            r"[1-9]\d?/[1-9]\d?/\d{4} ((0|[1-9]\d?):?){3} \d+:\d\d:\d\d", f"{x['date']} {x['time']} {x['eta']}"
        )
        for x in lines
    )
    assert lines[-1]["kpi"]["val/loss"] == kit.curve("run", "val/loss")[3] and "train/odd" not in lines[-1]["kpi"]
    assert "resumes" in lines[2]["message"] and kit.lines("own.json")[-1]["status"] == "SUCCESS"


@pytest.mark.slow
def test_the_mlflow_and_comet_hooks(flags):
    import sqlite3

    quiet = {
        "MLFLOW_DISABLE_TELEMETRY": "true",
        "COMET_ERROR_TRACKING_ENABLE": "false",
        "COMET_DISABLE_ANNOUNCEMENT": "true",
    }
    done = kit.cli(
        *flags, "--hooks", *(kit.ROOT / f"examples/{name}_hook.py:hook" for name in ("mlflow", "comet")), env=quiet
    )
    assert "training goes on" not in done.stderr
    store = sqlite3.connect("run/mlflow.db")
    assert dict(store.execute("select step, value from metrics where key = 'train/loss'")) == kit.curve("run")
    assert list(store.execute("select status from runs")) == [("FINISHED",)]
    messages = zipfile.ZipFile(next(Path("run/comet").glob("*.zip"))).read("messages.json").splitlines()
    metrics = [json.loads(line)["payload"].get("metric") or {} for line in messages]
    assert {m["step"]: m["metricValue"] for m in metrics if m.get("metricName") == "train/loss"} == kit.curve("run")


def test_posting_status_with_the_server_up_and_gone(flags, capsys):
    received = []

    class Handler(http.server.BaseHTTPRequestHandler):
        def do_POST(self):
            received.append(json.loads(self.rfile.read(int(self.headers["Content-Length"]))))
            self.send_response(204)
            self.end_headers()

    with http.server.HTTPServer(("127.0.0.1", 0), Handler) as server:
        threading.Thread(target=server.serve_forever).start()
        posting = [
            "--hooks",
            kit.ROOT / "examples/post_status.py:hook",
            "--",
            f"custom.status_url=http://127.0.0.1:{server.server_port}",
        ]
        try:
            kit.run(*flags, *posting)
        finally:
            server.shutdown()
    assert [(message["step"], message["outcome"]) for message in received] == [
        (0, None),
        (3, None),
        (3, None),
        (3, "completed"),
    ]
    assert (
        kit.run(*flags, "--out", "alone", *posting).step == 3
        and capsys.readouterr().err.count("status URL failed") == 1
    )


# Step 2 does not begin until the worker has said that the signal has reached it.
WAITING_FOR_THE_SIGNAL = """
if (event.name, event.step) == ('pre_training_step', 2):
    pathlib.Path('ready').touch()
    deadline = time.monotonic() + 300
    while 'SIGTERM: saving' not in pathlib.Path('said').read_text():
        assert time.monotonic() < deadline, 'the signal has not come'
        time.sleep(0.1)
"""


@pytest.mark.slow
@pytest.mark.parametrize("name", ["SIGUSR1", "SIGTERM"])
def test_the_slurm_script_saves_and_requeues_near_the_limit_but_not_when_cancelled(name, flags):
    """The cluster is absent, so its three commands are stand-ins; torchrun and the signals are real."""
    Path("bin").mkdir()
    commands = {"srun": 'echo $$ > step; exec "$@"', "scancel": "kill -TERM $(cat step)"}
    for program, body in (
        commands | {"scontrol": 'if [ $1 = show ]; then echo 127.0.0.1; else echo "$@" > requeued; fi'}
    ).items():
        Path("bin", program).write_text(f"#!/bin/sh\n{body}\n")
        Path("bin", program).chmod(0o755)
    Path("train.py").symlink_to(kit.ROOT / "train.py")
    cluster = {"SLURM_JOB_ID": "7", "SLURM_JOB_NODELIST": "x", "SLURM_JOB_NUM_NODES": "1", "SLURM_GPUS_ON_NODE": "1"}
    cluster |= {"PORT": "0", "PATH": f"{Path('bin').resolve()}:{Path(sys.executable).parent}:{os.environ['PATH']}"}
    flags += ["--epochs", 2, "--ckpt.every-epochs", 0, "--hooks", kit.write_hook(WAITING_FOR_THE_SIGNAL)]
    command = ["bash", kit.ROOT / "examples/slurm.sh", *map(str, flags)]
    with open("said", "w") as said, subprocess.Popen(command, env=os.environ | cluster, stderr=said) as job:
        while job.poll() is None and not Path("ready").exists():
            time.sleep(0.1)
        job.send_signal(getattr(signal, name))
    assert list(kit.curve("run")) == [1, 2], Path("said").read_text()
    assert saved() in ([2], [1, 2])  # if step 2 is slow to end, as on a busy machine, step 1 is saved meanwhile
    assert [path.read_text() for path in Path().glob("requeued")] == ["requeue 7\n"] * (name == "SIGUSR1")


@pytest.mark.parametrize(
    ("row", "expected"),
    [
        ({"Question": "?", "Answer": "#### 12"}, 1),
        ({"instruction": "?", "output": "It is 12."}, 1),
        ({"conversations": [{"from": "human", "value": "7?"}, {"from": "gpt", "value": "12"}]}, 1),
        ({"messages": [*kit_data.turns("?"), {"role": "assistant", "content": [{"type": "text", "text": "12"}]}]}, 1),
        ({"prompt": "?", "completion": "twelve"}, 0),
        ({"messages": kit_data.turns("12?")}, 0),
        ({"prompt": "12", "chosen": "a", "rejected": "b"}, 0),
        ({"Frage": "?", "Antwort": "12"}, 0),
        ({}, 0),
    ],
)
def test_the_gsm8k_reward_takes_any_row(row, expected):
    assert launch.load_function(f"{kit.ROOT}/examples/gsm8k_reward.py:reward", "")("So 12", row) == expected


def test_the_example_trains_the_last_turn_of_a_multi_turn_pair(flags):
    rows = [{"messages": row["prompt"], "chosen": "cat", "rejected": "dog"} for row in pairs(8)]
    kit.cli(*flags, "--data.train", kit.write_rows("p.jsonl", rows), "--data.val", script="examples/dpo.py")
    assert kit.curve("run")[1] == pytest.approx(0.6931, abs=1e-3) and kit.curve("run")[2] < 0.6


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
