"""Exports of a real model under llama.cpp. It needs llama-server on the PATH, and the converter:

LLAMA_CPP=FOLDER make test ARGS="-m llama_cpp"      where FOLDER has convert_hf_to_gguf.py
"""

import json
import os
import subprocess
import sys
import time
import urllib.request
from contextlib import suppress
from pathlib import Path

import kit
import pytest
import torch

import sample

pytestmark = pytest.mark.llama_cpp
QUESTIONS = ["Name a colour.", "What is 12 + 30?"]
TAGGED = kit.CHATML.replace("<|im_start|>", "<|turn|>").replace("<|im_end|>", "<|over|>")


def served(gguf):
    port = kit.free_port()
    command = ["llama-server", "-m", gguf, "--host", "127.0.0.1", "--port", str(port), "-c", "512"]
    with subprocess.Popen(command, stdout=subprocess.DEVNULL, stderr=subprocess.DEVNULL) as server:
        try:
            for question in QUESTIONS:
                asked = {"messages": [{"role": "user", "content": question}], "temperature": 0, "max_tokens": 60}
                request = urllib.request.Request(
                    f"http://127.0.0.1:{port}/v1/chat/completions", json.dumps(asked).encode()
                )
                for _ in range(300):
                    with suppress(OSError):
                        yield json.load(urllib.request.urlopen(request))["choices"][0]
                        break
                    time.sleep(0.2)
        finally:
            server.terminate()


@pytest.mark.parametrize(
    "more",
    [
        ["--optim.lr", 1e-4],
        ["--lora.rank", 8, "--optim.lr", 1e-3],
        ["--optim.lr", 5e-4, "--data.template", "tagged.jinja", "--model.add-tokens", "<|turn|>", "<|over|>", "<sure>"],
    ],
    ids=["sft", "merged lora", "new tokens"],
)
def test_llama_cpp_gives_our_greedy_reply_and_stops(more):
    torch.set_num_threads(2)
    Path("tagged.jinja").write_text(TAGGED)
    rows = [
        {"prompt": question, "completion": f"<sure> {answer}"}
        for question, answer in zip(QUESTIONS, ["Teal.", "42."], strict=True)
    ]
    kit.run(
        "--data.train",
        kit.write_rows("rows.jsonl", rows),
        "--epochs",
        20,
        "--ckpt.every-epochs",
        0,
        "--out",
        "run",
        *more,
    )
    sample.run("run/export", prompts="rows.jsonl", out="ours.jsonl", max_new_tokens=60)
    converter = Path(os.environ["LLAMA_CPP"], "convert_hf_to_gguf.py")
    subprocess.run([sys.executable, converter, "run/export", "--outtype", "f32", "--outfile", "model.gguf"], check=True)
    for ours, theirs in zip(kit.lines("ours.jsonl"), served("model.gguf"), strict=True):
        assert ours["stopped"] and theirs["finish_reason"] == "stop" and "<sure>" in ours["reply"]
        assert theirs["message"]["content"] == ours["reply"]
