"""Other people's clients of the endpoint, unchanged, each in a venv of its own. Their uploads are switched off.

make test ARGS="-m clients"      With CLIENT_VENVS=FOLDER, the venvs are kept there for the next time.
"""

import json
import os
import subprocess
import sys
from pathlib import Path

import kit
import pytest
import torch
from kit_agents import TOOLS, call, script, while_serving, write
from kit_recipes import run

pytestmark = pytest.mark.clients
PACKAGES = {
    "agents": ["openai-agents==0.30.0", "mcp==2.4.1"],
    "verifiers": ["verifiers==0.4.0", "uv"],  # without uv, it would fetch an installer
    "lmeval": [f"torch=={torch.__version__.partition('+')[0]}", "lm-eval[api,hf]==0.4.13"],
}
# The agent that puretune calls. It runs the harness in the harness's own Python, and reads the reward from its output.
AGENT = """
import os, subprocess
def agent(row, base_url, api_key):
    given = {"OPENAI_BASE_URL": base_url, "OPENAI_API_KEY": api_key}
    done = subprocess.run(["python", "harness.py", row["question"]], env=os.environ | given, capture_output=True)
    assert not done.returncode, done.stderr.decode()
    return float(done.stdout.split()[-1])
"""


@pytest.fixture
def use_venv(tmp_path, monkeypatch):
    def use(name):
        folder = Path(os.environ.get("CLIENT_VENVS", tmp_path), f"v_{name}")
        if not folder.exists():
            subprocess.run([sys.executable, "-m", "venv", folder], check=True)
        subprocess.run([folder / "bin/pip", "install", "-q", *PACKAGES[name]], check=True)
        monkeypatch.setenv("PATH", str(folder / "bin"), prepend=os.pathsep)

    return use


@pytest.fixture
def train(flags):
    kit.save_model("llama", "source", max_position_embeddings=4096)
    write(TOOLS, "source/chat_template.jinja")
    write(AGENT)
    data = ["--data.train", kit.write_rows("rows.jsonl", [{"question": "What is 41 + 1?"}]), "--data.val"]
    agent = ["--grpo.agent", "mine.py:agent", "--grpo.group-size", 2, "--grpo.patience", 300]
    return lambda *more: run("grpo", *flags, *data, *agent, "--model.source", "source", *more)


MCP_SERVER = '''
from mcp.server.mcpserver import MCPServer
server = MCPServer("sums")
@server.tool()
def add(a: int, b: int) -> str:
    """Add two numbers."""
    return f"The sum is {a + b}."
server.run()
'''
AGENTS_SDK = """
import asyncio, sys
from agents import Agent, Runner, set_default_openai_api, set_tracing_disabled
from agents.mcp import MCPServerStdio
set_default_openai_api("chat_completions")
set_tracing_disabled(True)
async def main():
    command = {"command": sys.executable, "args": ["sums.py"]}
    async with MCPServerStdio(command, client_session_timeout_seconds=99) as sums:
        agent = Agent(name="adder", instructions="Use your tools.", model="any", mcp_servers=[sums])
        if STREAMS:
            result = Runner.run_streamed(agent, sys.argv[1])
            async for event in result.stream_events():
                pass
        else:
            result = await Runner.run(agent, sys.argv[1])
    print(float(result.final_output == "42"))
asyncio.run(main())
"""


@pytest.mark.parametrize("streams", [False, True])
def test_the_agents_sdk_is_trained_with_the_tools_of_an_mcp_server(streams, use_venv, train, monkeypatch):
    use_venv("agents")
    write(MCP_SERVER, "sums.py")
    write(f"STREAMS = {streams}{AGENTS_SDK}", "harness.py")
    contexts = script(monkeypatch, [call("add", a=41, b=1), "42"], [call("add", a=4, b=1), "5"])
    train()
    assert "Add two numbers." in contexts[0][0] and "The sum is 42." in contexts[1][0] and "is 5." in contexts[1][1]
    assert [row["reward"] for row in kit.lines("run/conversations.jsonl")] == [1, 0]
    assert kit.curve("run", "train/grad_norm")[1] > 0 == kit.curve("run", "train/out_of_turn")[1]


TASKSET = """
import sys
import verifiers.v1 as vf
__all__ = ["Lengths"]
class Length(vf.Task[vf.TaskData]):
    @vf.reward(weight=1.0)
    async def length(self, trace: vf.Trace) -> float:
        return float(sum(map(ord, trace.last_reply)))
class Lengths(vf.Taskset[Length, vf.TasksetConfig]):
    def load(self):
        return [Length(vf.TaskData(idx=0, prompt=sys.argv[1]), self.config.task)]
"""
VERIFIERS = """
import asyncio, os
from verifiers.v1.clients import ModelContext
from verifiers.v1.configs.client import EvalClientConfig
from verifiers.v1.envs.single_agent.env import SingleAgentEnvConfig
from verifiers.v1.utils.loaders import load_environment
async def main():
    seat = {"harness": {"id": "null"}, "runtime": {"type": "subprocess"}}
    env = load_environment(SingleAgentEnvConfig(taskset={"id": "lengths"}, agent=seat))
    client = EvalClientConfig(base_url=os.environ["OPENAI_BASE_URL"], api_key_var="OPENAI_API_KEY")
    async with env.serving():
        episode = await env.run_episode(env.taskset.load()[0], ModelContext("any", client))
    assert episode.ok, [episode.errors, *(trace.errors for trace in episode.traces)]
    print(episode.traces[0].reward)
asyncio.run(main())
"""


def test_a_verifiers_environment_is_trained(use_venv, train, monkeypatch):
    use_venv("verifiers")
    monkeypatch.setenv("UV_PYTHON_DOWNLOADS", "never")
    write(TASKSET, "lengths.py")
    write(VERIFIERS, "harness.py")
    train("--sample.max-new-tokens", 8)
    for row in kit.lines("run/conversations.jsonl"):
        assert row["prompt"] == "What is 41 + 1?" and row["reward"] == sum(map(ord, row["reply"].strip()))
    assert kit.curve("run", "train/grad_norm")[1] > 0


TASK = {
    "dataset_path": "json",
    "dataset_kwargs": {"data_files": {"test": "sums.jsonl"}},
    "test_split": "test",
    "doc_to_text": "2 + 2 = 4\n{{question}} =",
}
KINDS = {
    "choose": {"output_type": "multiple_choice", "doc_to_choice": "choices", "doc_to_target": 1},
    "write": {
        "doc_to_target": " {{choices[1]}}",
        "generation_kwargs": {"until": ["\n"], "max_gen_toks": 4, "do_sample": False},
        "metric_list": [{"metric": "exact_match"}],
    },
}


def test_lm_eval_scores_the_served_model_as_its_own_back_end_does(use_venv, monkeypatch):
    use_venv("lmeval")
    model, sums = "HuggingFaceTB/SmolLM2-135M-Instruct", [(3**i, 2 * i + 5) for i in range(8)]
    rows = [{"question": f"{a} + {b}", "choices": [str(a + b + i) for i in (-1, 0, 1)]} for a, b in sums]
    kit.write_rows("sums.jsonl", rows)
    for name, kind in KINDS.items():
        write(json.dumps({"task": name} | TASK | kind), f"{name}.yaml")
    monkeypatch.setenv("HF_DATASETS_OFFLINE", "1")
    monkeypatch.setenv("HF_HUB_DISABLE_TELEMETRY", "1")

    def judged(back_end, settings):
        tasks = ["--tasks", ",".join(KINDS), "--include_path", ".", "--log_samples", "--output_path", back_end]
        subprocess.run(
            ["lm_eval", "--model", back_end, "--model_args", settings, "--device", "cpu", *tasks], check=True
        )
        results = json.loads(next(Path(back_end).rglob("results*")).read_text())["results"]
        answers = [
            [row["filtered_resps"] for row in kit.lines(path)] for path in sorted(Path(back_end).rglob("samples*"))
        ]
        chosen = [choice for row in answers[0] for choice in row]
        return results, [float(logprob) for logprob, _ in chosen], [is_greedy for _, is_greedy in chosen], answers[1]

    ours = while_serving(lambda url: judged("local-completions", f"model={model},base_url={url}/completions"), model)
    theirs = judged("hf", f"pretrained={model},dtype=float32")
    print(ours[0], max(abs(a - b) for a, b in zip(ours[1], theirs[1], strict=True)))
    assert ours == (theirs[0], pytest.approx(theirs[1], abs=1e-3), *theirs[2:])
