"""All the options of a run: each group belongs to the file that uses it, and here they are nested into one Config."""

import re
import sys
from collections.abc import Sequence
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any, TypeVar

from puretune import records
from ckpt import CkptConfig, read_info
from data import DataConfig
from model import LoraConfig
from optim import OptimConfig
from profile import ProfileConfig
from puretune.files.names import short_name
from puretune.folder import RunFolder, has_weights, trunk_of
from puretune.hf import ModelConfig
from puretune.importing import ROOT
from puretune.loggers import LogConfig
from puretune.options import parsing
from puretune.options.run import RunConfig
from safeio import require


@dataclass(frozen=True)
class ValConfig:
    """When to validate, and what to generate. The last step is always validated."""

    every_steps: int = 0
    """Validate every N steps; 0 for never."""
    every_epochs: int | None = None
    """Validate at the end of every Nth epoch; 0 for never. None: each epoch, unless --val.every-steps is given."""
    at_start: bool = False
    """Validate before the first step."""
    max_rows: int | None = None
    """Use only the first N rows of each set."""
    generate: int = 0
    """Generate replies to N validation rows."""
    max_new_tokens: int = 256
    """The longest reply to generate."""
    reward: tuple[str, ...] = ()
    """Each scores the generated replies: FILE.py:NAME or MODULE:NAME, a function (reply, row) or one written for TRL
    or verl; or a reward model's folder. val/reward is their sum."""
    only: bool = False
    """Validate the model as it is, and train nothing. This is what evaluate.py does."""
    worst: int = 5
    """With --val.only, print this many rows of the highest loss for each set."""
    samples: int = 1
    """Replies for each validated prompt, for pass@k. With neither this nor --val.temperature, GRPO draws groups."""
    temperature: float | None = None
    """For those replies. None: 1 if --val.samples is above 1, and otherwise 0, which is greedy."""

    def __post_init__(self) -> None:
        given: Any = self.reward  # older configs and scripts have one address here, or None
        addresses = [given] if isinstance(given, str) else given or []
        object.__setattr__(self, "reward", tuple(dict.fromkeys(one for one in addresses if one != "None")))
        for name in ("every_steps", "every_epochs", "generate", "worst"):
            require((getattr(self, name) or 0) >= 0, f"--val.{name.replace('_', '-')} cannot be negative")
        require(self.max_rows is None or self.max_rows > 0, "--val.max-rows must be at least 1")
        require(self.max_new_tokens > 0, "--val.max-new-tokens must be at least 1")
        require(self.samples > 0, "--val.samples must be at least 1")
        require(0 <= self.drawn_at < float("inf"), "--val.temperature must be 0 or more")
        require(self.drawn_at or self.samples == 1, "--val.samples above 1 needs a --val.temperature above 0")

    @property
    def draws(self) -> bool:
        """Has the user said how replies are drawn?"""
        return self.samples > 1 or self.temperature is not None

    @property
    def drawn_at(self) -> float:
        return float(self.samples > 1) if self.temperature is None else self.temperature


@dataclass(frozen=True)
class Config(RunConfig):
    """Fine-tune a language model. With no --data.train, run a small demo.

    Options come from the defaults, then --config FILE.toml, then the flags, then any key.path=value after a bare --.
    The [custom] table, or -- custom.key=value, is for your own hooks and functions.
    """

    model: ModelConfig = ModelConfig()
    lora: LoraConfig = LoraConfig()
    data: DataConfig = DataConfig()
    optim: OptimConfig = OptimConfig()
    val: ValConfig = ValConfig()
    ckpt: CkptConfig = CkptConfig()
    log: LogConfig = LogConfig()
    profile: ProfileConfig = ProfileConfig()

    recipe = ""  # no option: a recipe's subclass gives its name here, for its demo and its run folder


_C = TypeVar("_C", bound=Config)


def demo(recipe: str = "") -> dict[str, Any]:
    """examples/demo.toml, or a recipe's, with its files found from any working directory."""

    def located(value: Any) -> Any:
        if isinstance(value, dict):
            return {key: located(item) for key, item in value.items()}
        if isinstance(value, list):
            return [located(item) for item in value]
        is_file = isinstance(value, str) and value.startswith("examples/")
        return str(ROOT / value) if is_file and Path.cwd() != ROOT else value

    name = f"demo/{recipe}.toml" if recipe else "demo.toml"
    path = ROOT / "examples" / name
    return located(parsing.read_toml(str(path))) if path.exists() else {}


def _inherited(checkpoint: str, out: str | None) -> dict[str, Any]:
    """A branch's options: its own once it has begun, and before that its trunk's."""
    require(out, "--ckpt.branch-from needs --out, for the new run")
    own = RunFolder(Path(out or "").expanduser())
    is_checkpoint = has_weights(own) or read_info(Path(checkpoint).expanduser())
    advice = "name a step that RUN/checkpoints/ has kept (--ckpt.keep-top-k -1 keeps all)"
    require(is_checkpoint, f"--ckpt.branch-from {checkpoint} is no checkpoint; {advice}")
    folder = own if has_weights(own) and records.config_path(own.root).exists() else trunk_of(Path(checkpoint))
    path = records.config_path(folder.root)
    return parsing.read_toml(str(path)) if path.exists() else {}


def _fallback(recipe: str, given: dict[str, Any]) -> dict[str, Any]:
    """A command line that names no data gets the demo. An evaluation leaves the demo's run folder alone."""
    if given["ckpt"]["branch_from"] and not given["val"]["only"]:
        return _inherited(given["ckpt"]["branch_from"], given["out"])
    if given["data"]["train"] or (given["val"]["only"] and given["data"]["val"]):
        return {}
    defaults = demo(recipe)
    if given["val"]["only"]:
        defaults.pop("out", None)
    return defaults


def parse(cls: type[_C], argv: Sequence[str]) -> _C:
    """The config that a command line describes. One that names no training data gets the demo beneath it."""
    return parsing.parse(cls, argv, fallback=partial(_fallback, cls.recipe))


def _evaluation_name(config: Config) -> str:
    """It tells the model too, since one evaluation is there to be compared with another."""
    entries = config.data.val or config.data.train
    require(entries, "name the data to evaluate on with --data.val")
    model = re.sub(r"[^\w.-]+", "_", config.lora.adapter or config.model.source)[-100:].strip("._")
    return "-".join(filter(None, [model, config.model.quantize, short_name(entries[0])]))


def run_folder(config: Config) -> Path:
    if config.val.only:
        name = f"evaluate/{_evaluation_name(config)}"
    else:
        require(config.data.train, "name the data to train on with --data.train")
        name = short_name(config.data.train[0]) or "run"
    suffix = f"-{config.recipe}" if config.recipe else ""
    return Path(config.out or f"runs/{name}{suffix}").expanduser()
