"""What a run tells of itself: its metrics as a table and a picture, and its model card.

The metrics are read back from metrics.jsonl, so they span every resume.
"""

import io
import json
import math
import os
import re
import textwrap
import warnings
from collections.abc import Iterator, Sequence
from contextlib import suppress
from itertools import groupby
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import tomli_w
from torch.utils._pytree import tree_map_only

import ckpt
import grad
from puretune import records
from hooks import STEP_METRICS
from layers.weight_names import is_lora
from puretune.folder import CURVES_OPENING, RunFolder, begins_as_ours
from puretune.job import Job
from puretune.scores import data_sets, measured_on
from safeio import aligned, one_line, warn, write_text

Point = tuple[int, float]  # a step and its value
_HEADER = ["Metric", "First (step)", "Best (step)", "Last (step)"]


class Curve(NamedTuple):
    name: str
    stretches: list[list[Point]]  # a new stretch begins where the validation data or the scoring has changed
    direction: int  # 1 if higher is better, -1 if lower is, and 0 if neither

    @property
    def points(self) -> list[Point]:
        """The points that can be compared with the last one."""
        return self.stretches[-1]

    @property
    def best(self) -> Point | None:
        """The later step wins a tie, as among checkpoints."""
        if not self.direction:
            return None
        return max(self.points, key=lambda point: (self.direction * point[1], point[0]))


def _logged(path: Path) -> Iterator[tuple[str, Point]]:
    """Every finite value in metrics.jsonl, with its metric's name."""
    with suppress(FileNotFoundError), open(path, "rb") as file:
        for line in file:
            with suppress(ValueError, KeyError, TypeError, AttributeError):  # a line that a kill cut short
                metrics = json.loads(line)
                step = int(metrics.pop("step"))
                yield from ((name, (step, float(value))) for name, value in metrics.items() if value is not None)


def _stretches(name: str, points: list[Point], changes: list[dict[str, Any]]) -> list[list[Point]]:
    starts = [one["from_step"] for one in changes if measured_on(name, one["was"]) != measured_on(name, one["now"])]
    runs = groupby(points, key=lambda point: sum(start <= point[0] for start in starts))
    return [list(stretch) for _, stretch in runs]


def read_curves(folder: RunFolder, ranking: ckpt.CkptConfig, objective: grad.Objective) -> list[Curve]:
    """The curves that show learning, without speed and the like. The metric that ranks checkpoints comes first."""
    ranked = ckpt.metric_name(ranking.metric or "")
    hidden = {f"train/{name}" for name in STEP_METRICS} - {"train/loss", ranked}
    found: dict[str, dict[int, float]] = {}
    for name, (step, value) in _logged(folder.metrics):
        if "/" in name and name not in hidden:
            found.setdefault(name, {})[step] = value

    directions = dict(ckpt.DIRECTIONS)
    if objective.ranked_by == "reward":  # a policy gradient's loss says nothing of progress
        del directions["loss"]
    changes, curves = records.validation_changes(folder.root), []
    for name in sorted(found, key=lambda name: (name != ranked, not name.startswith("val/"))):
        if name != ranked and found[name] == found.get(name.rpartition("/")[0]):
            continue  # the only reward function, which the total already shows
        direction = ckpt.direction(ranking) if name == ranked else directions.get(ckpt.kind_of(name), 0)
        curves.append(Curve(name, _stretches(name, sorted(found[name].items()), changes), direction))
    return curves


def best_values(folder: RunFolder, ranking: ckpt.CkptConfig, objective: grad.Objective) -> dict[str, float]:
    """The best value of each validation metric, and of the metric that ranks checkpoints, as best/NAME."""
    curves, ranked = read_curves(folder, ranking, objective), ckpt.metric_name(ranking.metric or "")
    scored = [curve for curve in curves if curve.name.startswith("val/") or curve.name == ranked]
    return {f"best/{curve.name}": curve.best[1] for curve in scored if curve.best}


def _number(value: float) -> str:
    is_plain = value == 0 or 1e-3 <= abs(value) < 1e6
    return f"{value:.4f}" if is_plain else f"{value:.2e}"


def _cells(curve: Curve) -> list[str]:
    points = [curve.points[0], curve.best, curve.points[-1]]
    return [f"{_number(point[1])} ({point[0]})" if point else "-" for point in points]


def _footnote(curves: list[Curve]) -> str:
    if all(len(curve.stretches) == 1 for curve in curves):
        return ""
    return "The validation data changed during the run. Values from before that do not compare, and are left out."


def as_table(curves: list[Curve]) -> str:
    rows = [_HEADER, *([one_line(curve.name), *_cells(curve)] for curve in curves)]
    return f"{aligned(rows, gap=3)}\n{_footnote(curves)}".rstrip()


# curves.svg, with a panel for each kind of metric. matplotlib is imported only to draw it.

_COLOURS = ["#0072b2", "#d55e00", "#009e73", "#cc79a7", "#e69f00", "#56b4e9"]  # Okabe and Ito's, for colour blindness
_MOST_PANELS = 8
_MOST_POINTS = 300  # a longer curve is drawn as the means of this many parts
_MOST_DOTS = 40  # a shorter curve has its points marked
_STYLE = {
    "font.size": 9,
    "text.parse_math": False,  # users name the metrics, and a $ in a name is no formula
    "svg.fonttype": "none",  # text stays text, in the viewer's fonts
    "svg.hashsalt": "puretune",  # so that the same curves give the same file
    "path.simplify": False,
}


def _thinned(points: list[Point]) -> np.ndarray:
    parts = np.array_split(np.array(points), min(len(points), _MOST_POINTS))
    return np.array([part.mean(axis=0) for part in parts])


def _short(name: str) -> str:
    name = one_line(name)
    return name if len(name) <= 28 else f"{name[:13]}…{name[-14:]}"


def _draw_panel(axes: Any, kind: str, curves: list[Curve], last_step: int) -> None:
    # Training is drawn first, to lie under validation. Where the colours run out, single sets are left out.
    shown = sorted(curves, key=lambda curve: (curve.name.count("/"), curve.name))[: len(_COLOURS)]
    lines = {}
    for curve, colour in zip(shown, _COLOURS, strict=False):
        for stretch in curve.stretches:
            marker = "." if len(stretch) <= _MOST_DOTS else None
            [lines[curve.name]] = axes.plot(*_thinned(stretch).T, color=colour, marker=marker)
    count = f" ({len(shown)} of {len(curves)} curves)" if len(shown) < len(curves) else ""
    axes.set_title(_short(kind) + count, loc="left", fontweight="bold", y=1)
    axes.set(xlabel="step", xlim=(-0.02 * last_step, 1.02 * last_step))
    axes.locator_params(nbins=5)
    axes.locator_params(axis="x", integer=True)
    axes.yaxis.set_major_formatter("{x:g}")  # with no common factor, which would lie over the title
    axes.grid(axis="y", color="#e2e2e2")
    names = [_short(name) for name in lines]
    axes.legend(
        lines.values(), names, loc="upper left", bbox_to_anchor=(-0.1, -0.2), ncols=2, frameon=False, fontsize=8
    )


def draw(curves: list[Curve]) -> str:
    """The picture, as SVG."""
    from matplotlib import figure, style

    last_step = max(1, *(curve.points[-1][0] for curve in curves))
    kinds = list(dict.fromkeys(ckpt.kind_of(curve.name) for curve in curves))[:_MOST_PANELS]
    rows, columns, svg = math.ceil(len(kinds) / 2), min(len(kinds), 2), io.StringIO()
    with style.context(["default", _STYLE]), warnings.catch_warnings(action="ignore"):  # as of a font's missing letters
        picture = figure.Figure(figsize=(5 * columns, 3.4 * rows))
        for i, kind in enumerate(kinds):
            of_the_kind = [curve for curve in curves if ckpt.kind_of(curve.name) == kind]
            row, column = divmod(i, columns)
            # Placed by hand, with room below for the legend. An automatic layout would draw everything twice.
            place = ((column + 0.14) / columns, 1 - (row + 0.68) / rows, 0.8 / columns, 0.58 / rows)
            _draw_panel(picture.add_axes(place), kind, of_the_kind, last_step)
        picture.savefig(svg, format="svg", metadata=dict.fromkeys(["Date", "Creator", "Format", "Type"]))
    # A later launch knows the file for ours by its opening.
    attributes, _, body = svg.getvalue().partition("<svg")[2].partition(">")
    return CURVES_OPENING + re.sub(r' xmlns="[^"]*"', "", attributes) + ">" + body


def write_picture(path: Path, curves: list[Curve]) -> bool:
    """False, after a warning, if the picture is not written. The run has done its work by now, and must not fail."""
    if path.exists() and not begins_as_ours(path):
        warn(f"{path} is not as puretune writes it, so it stays, and the curves are not drawn")
        return False
    try:
        write_text(path, draw(curves))
    except Exception as error:
        warn(f"the curves are not drawn: {type(error).__name__}: {error}")
        return False
    return True


# The model card, a README.md for the hub. It is made to be published, so it has no local paths.

_REPOSITORY = r"\w[\w.-]*(?:/[\w.-]+)?"
# Options that do not change the model, and those that may hold secrets: [custom] and a template's variables.
_LEFT_OUT = {"format_version", "out", "custom", "log", "profile", "ckpt", "debugger"}
_LEFT_OUT |= {"data.cache", "data.val_cache", "data.cache_dir", "data.preview", "data.template_vars"}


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


def _publishable(table: dict[str, Any], left_out: set[str], prefix: str = "") -> dict[str, Any]:
    """The options that are set, but for those whose keys are `left_out`."""
    groups = {key: _publishable(x, left_out, f"{prefix}{key}.") for key, x in table.items() if isinstance(x, dict)}
    return {key: x for key, x in (table | groups).items() if prefix + key not in left_out and x not in ("None", [], {})}


def _plain(text: str) -> str:
    """Escape the text, so that Markdown shows it as it is, in a sentence or a table's cell."""
    marks = r"[\\`*\[\]<>|&~$!]|(?<![^\W_])_|_(?![^\W_])"  # an underscore within a word means nothing
    return re.sub(marks, lambda mark: f"&#{ord(mark[0])};", one_line(text))


def _markdown_table(header: Sequence[str], rows: Sequence[Sequence[str]]) -> str:
    lines = [header, ["---"] * len(header), *([_plain(cell) for cell in row] for row in rows)]
    return "\n".join(f"| {' | '.join(line)} |" for line in lines)


def _front_matter(job: Job, hub: re.Match[str] | None, options: dict[str, Any]) -> str:
    objective, net = job.objective, job.net
    facts: dict[str, Any] = {"tags": ["puretune", one_line(objective.name.partition(" ")[0])]}
    if not any(map(is_lora, job.trained)):  # an adapter's folder gets this card too, and is PEFT's
        facts["library_name"] = "transformers"
    if objective.needs == "scores":
        facts["pipeline_tag"] = "text-classification"
    elif net.arch:
        facts["pipeline_tag"] = "image-text-to-text" if net.tower else "text-generation"
    if hub:
        facts["base_model"] = hub["name"]
    datasets = re.findall(rf"hf://datasets/({_REPOSITORY})", " ".join(options["data"]["train"]))
    if datasets:
        facts["datasets"] = list(dict.fromkeys(datasets))
    lines = [f"{key}: {json.dumps(value)}" for key, value in facts.items()]  # JSON is YAML
    return "\n".join(["---", *lines, "---"])


def _overview(
    job: Job, hub: re.Match[str] | None, options: dict[str, Any], info: dict[str, Any], run_step: int
) -> list[list[str]]:
    source = options["model"]["source"]
    base = f"{hub['name']}, at commit {hub['commit']}" if hub else source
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
        rows.append([curve.name, "-" if value is None else _number(value), *_cells(curve)])
    header = [_HEADER[0], f"This model (step {info['step']})", *_HEADER[1:]]
    return ["## Metrics", _markdown_table(header, rows), _footnote(curves)]


def model_card(job: Job, options: dict[str, Any], curves: list[Curve], info: dict[str, Any], run_step: int) -> str:
    """`options` are as in config.toml, and `info` is that of the exported checkpoint."""
    options = tree_map_only(str, _without_folders, _publishable(options, _LEFT_OUT.union(job.config.ignored())))
    # An indented block is the one Markdown form that nothing inside it can end.
    as_toml = "\n".join(map(one_line, tomli_w.dumps(options).split("\n")))
    hub = re.fullmatch(rf"(?P<name>{_REPOSITORY})@(?P<commit>\w+)", job.source.address)  # None for a local model
    sections = [
        _front_matter(job, hub, options),
        f"# {_plain(job.folder.root.resolve().name)}",
        _markdown_table(["Trained with", "puretune"], _overview(job, hub, options, info, run_step)),
        *(_metrics(curves, info) if curves else []),
        "## Options",
        "As they stood when training ended.",
        textwrap.indent(as_toml.rstrip(), "    "),
    ]
    return "\n\n".join(filter(None, sections)) + "\n"
