"""The sampler's speed, beside another commit's and llama.cpp's if you name them. The sides take turns, a case each.

python bench/sampler.py [COMMIT] [--rounds 3] [--gguf MODEL.gguf]

A token's time is that of sampling many, less that of sampling one. So it leaves out the prompts, and includes whatever
is done once to the weights. "Products alone" multiplies by each of the matrices, as the sampler has made them ready.
`--gguf` is the same model in float32, for llama-batched-bench on the PATH.
"""

import argparse
import json
import statistics
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable
from contextlib import ExitStack, nullcontext
from functools import partial
from importlib import import_module
from pathlib import Path
from typing import Any

ROOT = Path(__file__).resolve().parent.parent
# Rows, distinct prompts, the length of those, and the tokens that are timed
TOKENS = {
    "ms a token: 1 row": (1, 1, 64, 64),
    "ms a token: 8 rows": (8, 1, 64, 128),
    "ms a token: 32 rows": (32, 4, 64, 128),
    "ms a token: 32 rows on four prompts of 1,024": (32, 4, 1024, 64),
}
PRODUCTS = "products alone"
EPISODES = "ms: 16 episodes of six turns on two prompts of 830"


def serve(checkout: str) -> None:
    """One side: for each line of its input, it times that case."""
    sys.path[0] = checkout
    import numpy as np

    import parallel

    package = "puretune." if Path(checkout, "puretune").exists() else ""  # an older commit has them at the top level
    decoding, hf, launch, options = (import_module(package + name) for name in ("decoding", "hf", "launch", "options"))

    config = options.Config()
    launch.configure_process(config)
    net, world = hf.decoder(hf.open_source(config.model), config.lora), parallel.find_world()
    params = {name: net.read(name, slice(None)).to(world.device) for name in net.shapes}
    random = np.random.RandomState(0)

    def text(length: int) -> list[int]:
        return random.randint(10, min(net.arch.vocab if net.arch else 0, 30000), length).tolist()

    def sample(net: Any, prompts: list[list[int]], tokens: int) -> list[Any]:
        seeds = [[i] for i in range(len(prompts))]
        return decoding.sample(net, params, prompts, seeds, [], decoding.SampleConfig(tokens))

    def seconds(work: Callable[[], object]) -> float:
        began = time.perf_counter()
        work()
        return time.perf_counter() - began

    def episodes() -> None:
        prompts = [text(830), text(830)] * 8
        with decoding.session(net, has_turns=True) if hasattr(decoding, "session") else nullcontext(net) as within:
            for _ in range(6):
                prompts = [
                    [*p, *reply.ids, *text(12)] for p, reply in zip(prompts, sample(within, prompts, 6), strict=True)
                ]

    def products(rows: int) -> float:
        from layers.fast import projections
        from layers.weights import Weights

        with decoding.session(net) as within:
            sample(within, [[1]] * rows, 16)
            calls = []
            for p in within.session.network.ready[1:]:
                names = [name.removesuffix(".weight") for name in p if name.endswith(".weight") and p[name].ndim == 2]
                joined = {part for name in names if "+" in name for part in name.split("+")}
                for name in (name for name in names if name not in joined):
                    x = p[f"{name}.weight"].new_ones(rows, p[f"{name}.weight"].shape[1])
                    calls.append(partial(projections.in_decoding, Weights(p), name, x))
            return statistics.median(seconds(lambda: [call() for call in calls]) for _ in range(15))

    for case in map(str.strip, sys.stdin):
        if case.startswith(PRODUCTS):
            print(1e3 * products(TOKENS[case.removeprefix(PRODUCTS)][0]), flush=True)
            continue
        if case == EPISODES:
            print(1e3 * seconds(episodes), flush=True)
            continue
        rows, count, length, tokens = TOKENS[case]
        prompts = [text(length) for _ in range(count)] * (rows // count)
        one, many = (seconds(partial(sample, net, prompts, new)) for new in (1, 1 + tokens))
        print(1e3 * (many - one) / tokens, flush=True)


def ask(side: Any, case: str) -> float:
    print(case, file=side.stdin, flush=True)
    return float(side.stdout.readline())


def llama_cpp(gguf: str, case: str) -> float | None:
    """It can share one prompt among all rows, which is its best setting. Long prompts take it minutes."""
    import torch

    if case not in TOKENS or TOKENS[case][2] > 512:
        return None
    rows, _, length, tokens = TOKENS[case]
    sizes = f"-npp {length} -ntg {tokens} -npl {rows} -c {length + rows * tokens + 256} -t {torch.get_num_threads()}"
    command = ["llama-batched-bench", "-m", gguf, *sizes.split(), "-pps", "-kvu", "--output-format", "jsonl"]
    done = subprocess.run(command, check=True, capture_output=True, text=True)
    line = next(line for line in (done.stdout + done.stderr).splitlines() if '"t_tg"' in line)
    return 1e3 * json.loads(line[line.index("{") :])["t_tg"] / tokens


def main() -> None:
    import harness

    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("commit", nargs="?")
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--gguf")
    args = parser.parse_args()
    with tempfile.TemporaryDirectory() as folder, ExitStack() as running:
        checkouts = {"puretune": str(ROOT)}
        if args.commit:
            archive = subprocess.run(["git", "archive", args.commit], cwd=ROOT, check=True, capture_output=True).stdout
            subprocess.run(["tar", "-x", "-C", folder], input=archive, check=True)
            checkouts[args.commit] = folder
        sides: dict[str, Callable[[str], float | None]] = {}
        for name, checkout in checkouts.items():
            command = [sys.executable, __file__, "--serve", checkout]
            side = subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True)
            sides[name] = partial(ask, running.enter_context(side))
            sides[name](next(iter(TOKENS)))  # to warm up
        sides[PRODUCTS] = lambda case: sides["puretune"](PRODUCTS + case) if case in TOKENS else None
        sides |= {"llama.cpp": partial(llama_cpp, args.gguf)} if args.gguf else {}

        table = []
        for case in [*TOKENS, EPISODES]:
            rounds = [{name: sides[name](case) or 0 for name in list(sides)[:: (-1) ** i]} for i in range(args.rounds)]
            row = {"case": case}
            for name in sides:
                ratio = statistics.median(times[name] / times["puretune"] for times in rounds)
                row[name] = f"{statistics.median(times[name] for times in rounds):,.0f} ({ratio:.2f}x)" if ratio else ""
            table.append(row)
    harness.table(table)


if __name__ == "__main__":
    serve(sys.argv[2]) if sys.argv[1:2] == ["--serve"] else main()
