"""The model card: a run's facts as a README.md for the hub. It is made to be published, so it has no local paths."""

import json
import os
import re
import textwrap
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import tomli_w

from layers.weight_names import is_lora
from puretune.job import Job
from puretune.report.curves import HEADER, Curve, cells, footnote, number, one_line
from puretune.scores import data_sets

_REPOSITORY = r"\w[\w.-]*(?:/[\w.-]+)?"
# Options that do not change the model, and those that may hold secrets: [custom] and a template's variables.
_LEFT_OUT = {"format_version", "out", "custom", "log", "profile", "ckpt", "debugger"}
_LEFT_OUT |= {"data.cache", "data.val_cache", "data.cache_dir", "data.preview", "data.template_vars"}
_ONLY_FROM_SCRATCH = {"model.scratch_layers", "model.scratch_width"}


def _without_folders(text: str) -> str:
    """Shorten a path, or NAME=PATH: relative to the working directory if it lies there, and otherwise to its name."""
    match = re.fullmatch(r"([^/=]+=)?((?:~[^/]*|\.\.)?/.+)", text, re.DOTALL)
    if not match or match[2].startswith("//"):
        return text
    path = Path(os.path.abspath(os.path.expanduser(match[2])))
    if len(path.parts) <= 2 and not os.path.exists(path):  # such as the token /think
        return text
    is_near = path.is_relative_to(Path.cwd()) and Path.cwd() != Path("/")
    return (match[1] or "") + (str(path.relative_to(Path.cwd())) if is_near else path.name)


def _publishable(value: Any, left_out: set[str], prefix: str = "") -> Any:
    """The options that are set and affect the model, without local paths."""
    if isinstance(value, str):
        return _without_folders(value)
    if isinstance(value, list):
        return [_publishable(item, left_out) for item in value]
    if not isinstance(value, dict):
        return value
    wanted = {key: item for key, item in value.items() if prefix + key not in left_out}
    cleaned = {key: _publishable(item, left_out, f"{prefix}{key}.") for key, item in wanted.items()}
    return {key: item for key, item in cleaned.items() if item not in ("None", [], {})}


def _plain(text: str) -> str:
    """Escape the text, so that Markdown shows it as it is, in a sentence or a table's cell."""
    marks = r"[\\`*\[\]<>|&~$!]|(?<![^\W_])_|_(?![^\W_])"  # an underscore within a word means nothing
    return re.sub(marks, lambda mark: f"&#{ord(mark[0])};", one_line(text))


def _markdown_table(header: Sequence[str], rows: Sequence[Sequence[str]]) -> str:
    lines = [header, ["---"] * len(header), *([_plain(cell) for cell in row] for row in rows)]
    return "\n".join(f"| {' | '.join(line)} |" for line in lines)


def _on_the_hub(address: str) -> tuple[str, str] | None:
    """The base model's repository and commit, if the model came from the hub."""
    match = re.fullmatch(rf"({_REPOSITORY})@(\w+)", address)
    return (match[1], match[2]) if match else None


def _front_matter(job: Job, hub: tuple[str, str] | None, options: dict[str, Any]) -> str:
    objective, net = job.objective, job.net
    facts: dict[str, Any] = {"tags": ["puretune", one_line(objective.name.partition(" ")[0])]}
    if not any(map(is_lora, job.trained)):  # an adapter's folder gets this card too, and is PEFT's
        facts["library_name"] = "transformers"
    if objective.needs == "scores":
        facts["pipeline_tag"] = "text-classification"
    elif net.arch:
        facts["pipeline_tag"] = "image-text-to-text" if net.tower else "text-generation"
    if hub:
        facts["base_model"] = hub[0]
    datasets = re.findall(rf"hf://datasets/({_REPOSITORY})", " ".join(options["data"]["train"]))
    if datasets:
        facts["datasets"] = list(dict.fromkeys(datasets))
    lines = [f"{key}: {json.dumps(value)}" for key, value in facts.items()]  # JSON is YAML
    return "\n".join(["---", *lines, "---"])


def _overview(job: Job, options: dict[str, Any], info: dict[str, Any], run_step: int) -> list[list[str]]:
    source = options["model"]["source"]
    hub = _on_the_hub(job.source.address)
    base = f"{hub[0]}, at commit {hub[1]}" if hub else source
    step = f"{info['step']:,} of {run_step:,}"
    if info["step"] != run_step:
        step += f", the best checkpoint by {job.config.ckpt.metric}"
    trained = f"{job.size(job.trained):,} of {job.size(job.net.shapes):,}"
    if any(map(is_lora, job.trained)):
        trained += ", with LoRA"
    if job.net.packed:
        trained += ", over 4-bit weights. A merged model holds those, unpacked, and not the base's own."
    rows = [
        ["Base model", "none: trained from random weights" if source == "scratch" else base],
        ["Objective", job.objective.name],
        ["Step", step],
        ["Trained weights", trained],
        ["Training data", ", ".join(options["data"]["train"])],
    ]
    if edited := info.get("edited_formulas"):
        rows.append(["Edited formulas", f"{', '.join(edited)}. Without these edits, the model gives other results."])
    for name, fingerprint in data_sets(info["identity"]).items():
        rows.append([f"Rows ({name})", re.sub(r", tokens \w+", "", fingerprint)])
    return rows


def _metrics(curves: list[Curve], info: dict[str, Any]) -> list[str]:
    rows = []
    for curve in curves:
        value = info["metrics"].get(curve.name)
        rows.append([curve.name, "-" if value is None else number(value), *cells(curve)])
    header = [HEADER[0], f"This model (step {info['step']})", *HEADER[1:]]
    return ["## Metrics", _markdown_table(header, rows), footnote(curves)]


def model_card(job: Job, options: dict[str, Any], curves: list[Curve], info: dict[str, Any], run_step: int) -> str:
    """`options` are as in config.toml, and `info` is that of the exported checkpoint."""
    is_from_scratch = options["model"]["source"] == "scratch"
    options = _publishable(options, _LEFT_OUT if is_from_scratch else _LEFT_OUT | _ONLY_FROM_SCRATCH)
    # An indented block is the one Markdown form that nothing inside it can end.
    as_toml = "\n".join(map(one_line, tomli_w.dumps(options).split("\n")))
    sections = [
        _front_matter(job, _on_the_hub(job.source.address), options),
        f"# {_plain(job.folder.root.resolve().name)}",
        _markdown_table(["Trained with", "puretune"], _overview(job, options, info, run_step)),
        *(_metrics(curves, info) if curves else []),
        "## Options",
        "As they stood when training ended.",
        textwrap.indent(as_toml.rstrip(), "    "),
    ]
    return "\n\n".join(filter(None, sections)) + "\n"
