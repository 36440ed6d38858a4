"""Time and heap memory to tokenize many rows, cold and warm, beside TRL's preparation of the same rows.

    python bench/preparation.py FILE [--rows 100000 1000000]

FILE's rows are repeated, each with a number of its own. Heap is the peak of RssAnon, so this needs Linux.
"""

import argparse
import json
import multiprocessing
import re
import tempfile
import threading
import time
from concurrent.futures import ProcessPoolExecutor
from functools import partial
from itertools import cycle, islice
from pathlib import Path

import harness

import train
from puretune import files, options, rows
from puretune.job import planning


def prepare(trainer: str, path: Path) -> tuple[float, float]:
    heap = [0]

    def watch() -> None:
        while True:
            heap.append(int(re.findall(r"RssAnon:\s+(\d+)", Path("/proc/self/status").read_text())[0]))
            time.sleep(0.2)

    threading.Thread(target=watch, daemon=True).start()
    if trainer == "TRL":
        import datasets
        import transformers
        import trl

        model = transformers.AutoModelForCausalLM.from_pretrained(options.Config().model.source)
        began = time.perf_counter()
        dataset = datasets.Dataset.from_json(str(path), cache_dir=str(path.parent / "trl"))
        trl.SFTTrainer(model, trl.SFTConfig(str(path.parent), bf16=False, report_to="none"), train_dataset=dataset)
    else:
        began = time.perf_counter()
        planning.plan(train.parse(["--data.train", str(path), "--data.cache-dir", str(path.parent / "cache")]))
    return time.perf_counter() - began, max(heap) / 1e6


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("file")
    parser.add_argument("--rows", type=int, nargs="+", default=[100_000, 1_000_000])
    args, results = parser.parse_args(), []
    parsed = [rows.parse(record) for _, record in files.read(files.find([args.file])[0], partial(rows.is_known, None))]
    chats = [said.messages for said in parsed if not isinstance(said, str)]
    for count in args.rows:
        with tempfile.TemporaryDirectory() as folder:
            with open(path := Path(folder, "rows.jsonl"), "w") as file:
                for i, (first, *rest) in enumerate(islice(cycle(chats), count)):
                    print(json.dumps({"messages": [first | {"content": f"{i}. {first['content']}"}, *rest]}), file=file)
            for trainer in ["puretune, cold", "puretune, warm", *["TRL"] * (count == args.rows[0])]:
                with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as fresh_process:
                    seconds, heap = fresh_process.submit(prepare, trainer, path).result()
                results.append(
                    {"rows": f"{count:,}", "": trainer, "seconds": f"{seconds:.1f}", "heap GB": f"{heap:.2f}"}
                )
    harness.table(results)


if __name__ == "__main__":
    main()
