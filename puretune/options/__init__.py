"""All the options of a run, as one Config. Most groups of options are defined in the file that uses them."""

import re
from collections.abc import Sequence
from dataclasses import dataclass, field, fields
from pathlib import Path
from typing import Any, Literal, TypeVar, cast

from torch.utils._pytree import tree_map_only
from tyro.conf import DisallowNone, Suppress

from ckpt import CkptConfig, read_info
from data import DataConfig
from model import LoraConfig
from optim import USUAL_RATE, OptimConfig
from profile import ProfileConfig
from puretune.files import short_name
from puretune.folder import RunFolder, config_path, has_weights, trunk_of
from puretune.hf import ModelConfig
from puretune.importing import ROOT
from puretune.loggers import LogConfig
from puretune.options import parsing
from safeio import Address, FloatAbove0, FloatFrom0, IntFrom0, IntFrom1, UserError, check_types, require

Keys = tuple[str, ...]
FOR_REPLIES: Keys = ("val.generate", "val.max_new_tokens", "val.reward", "val.samples", "val.temperature")
FOR_TRAINING: Keys = ("epochs", "max_steps", "remat", "optim.*", "ckpt.*", "profile.*", "val.every_*", "val.at_start")
FOR_TRAINING += ("val.only", "log.*every_steps", "log.tensorboard", "data.shuffle", "data.repeats", "model.freeze")
FOR_TRAINING += ("model.train_tower", "model.learn_stop", "lora.rank", "lora.al*", "lora.targets", "lora.experts")


@dataclass(frozen=True)
class ValConfig:
    """When to validate, and what to generate. The last step is always validated."""

    every_steps: IntFrom0 = 0
    """Validate every N steps; 0 for never."""
    every_epochs: IntFrom0 | None = None
    """Validate at the end of every Nth epoch; 0 for never. None: each epoch, unless --val.every-steps is given."""
    at_start: bool = False
    """Validate before the first step."""
    max_rows: IntFrom1 | None = None
    """Use only the first N rows of each set."""
    generate: IntFrom0 = 0
    """Generate replies to N validation rows."""
    max_new_tokens: IntFrom1 = 256
    """The longest reply to generate."""
    reward: tuple[Address, ...] = ()
    """Rewards that score the generated replies; val/reward is their sum. Each is a reward model's folder, or the
    FILE.py:NAME or MODULE:NAME of a function that takes (reply, row) or was written for TRL or verl."""
    only: bool = False
    """Validate the model as it is, and train nothing. This is what evaluate.py does."""
    worst: IntFrom0 = 5
    """With --val.only, print the N rows of each set that have the highest loss."""
    samples: IntFrom1 = 1
    """Generate N replies to each prompt, for pass@k. By default, GRPO validates on groups as it trains on them."""
    temperature: FloatFrom0 | None = None
    """The temperature of the generated replies. None: 1 if --val.samples is above 1, and otherwise 0 (greedy)."""

    def __post_init__(self) -> None:
        check_types(self, "val.")
        # Configs of earlier releases say reward = "None" for no reward.
        distinct = {(one, id(getattr(one, "value", None))): one for one in self.reward if one != "None"}
        object.__setattr__(self, "reward", tuple(distinct.values()))
        require(self.drawn_at or self.samples == 1, "--val.samples above 1 needs a --val.temperature above 0")

    @property
    def draws(self) -> bool:
        """Has the user said how replies are sampled?"""
        return self.samples > 1 or self.temperature is not None

    @property
    def drawn_at(self) -> float:
        """The temperature, with its default filled in."""
        return float(self.samples > 1) if self.temperature is None else self.temperature


@dataclass(frozen=True)
class Config:
    """Fine-tune a language model. With no --data.train, run a small demo."""

    out: str | None = None
    """The run folder; the same command with the same folder resumes. None: runs/NAME_OF_THE_DATA."""
    seed: int = 0
    """Seed for the order of the rows and for fresh weights."""
    epochs: IntFrom1 = 1
    """Passes over the training data."""
    max_steps: IntFrom1 | None = None
    """Train for this many steps, whatever --epochs says."""
    batch_size: IntFrom1 = 8
    """Rows in each update, over all processes."""
    micro_tokens: IntFrom1 | None = None
    """Tokens in a micro-batch. This changes the memory used, never the result. None: on a GPU, the most that fit."""
    dtype: Literal["auto", "float32", "bfloat16"] = "auto"
    """The type to compute in; trained weights are always kept in float32. auto: bfloat16 on a GPU or AMX."""
    remat: DisallowNone[bool | None] = None
    """Recompute each block in the backward pass: far less memory, a third more time. None: only as many as need it."""
    compile: bool = False
    """Compile the model's blocks with torch.compile."""
    shard: bool = False
    """Under torchrun, split weights, gradients and optimizer state over the processes."""
    hooks: tuple[Address, ...] = ()
    """Your own hooks, each FILE.py:NAME or MODULE:NAME."""
    dryrun: bool = False
    """Check everything and show what would be trained, without loading weights."""
    deterministic: bool = False
    """Use deterministic algorithms, with no compiling and no background loading."""
    debugger: bool = False
    """Make rank 0 wait for debugpy on 127.0.0.1:3002."""
    custom: Suppress[dict[str, Any]] = field(default_factory=dict)
    memory_gb: FloatAbove0 | None = field(default=None, kw_only=True)
    """The memory of each device, which the job is fitted into, on a CPU too. None: this machine's."""
    shard_over: IntFrom1 | None = field(default=None, kw_only=True)
    """With --shard, each group of N processes, such as one machine's, holds a copy of the model. None: one group."""
    plain: bool = field(default=False, kw_only=True)
    """Use only the plain formulas: no hand-written pullback, fused kernel or graph. It takes more time and memory."""

    model: ModelConfig = ModelConfig()
    lora: LoraConfig = LoraConfig()
    data: DataConfig = DataConfig()
    optim: OptimConfig = OptimConfig()
    val: ValConfig = ValConfig()
    ckpt: CkptConfig = CkptConfig()
    log: LogConfig = LogConfig()
    profile: ProfileConfig = ProfileConfig()

    # These are no options. A recipe's subclass gives its own.
    recipe = ""  # the name, for its demo and its run folder
    rates = (USUAL_RATE, 3e-4)  # what --optim.lr is if it is left open: in full, and with LoRA
    usual_conversations = 0  # what --log.conversations is if it is left open
    first_flags = cast(Keys, ("data.max_len", "val.generate", "remat"))  # --help begins with these, after the usual
    unlisted = cast(Keys, ())  # patterns for the options that never have an effect, which --help leaves out

    @property
    def conversations(self) -> int:
        return self.usual_conversations if self.log.conversations is None else self.log.conversations

    def __post_init__(self) -> None:
        check_types(self, "")
        require(self.shard or self.shard_over is None, "--shard-over needs --shard")
        require(not (self.plain and self.compile), "--plain turns every fast path off, so it takes no --compile")
        require(0 <= self.seed < 2**32, "--seed must be from 0 to 2**32 - 1")

    def ignored(self) -> dict[str, str]:
        """The options that this job would not obey, each with the reason. A recipe adds its own."""
        found = {} if self.val.only else {"val.worst": "only evaluate.py and --val.only list rows"}
        if self.val.only and self.log.tensorboard:
            found["log.tensorboard"] = "an evaluation has no curves"
        if not (self.val.only or self.data.val or self.data.val_fraction):
            when = ["val.every_steps", "val.every_epochs", "val.at_start", "val.max_rows"]
            found |= dict.fromkeys(when, "there is no --data.val and no --data.val-fraction")
        if self.model.source != "scratch":
            found |= dict.fromkeys(["model.scratch_layers", "model.scratch_width"], "it is for --model.source scratch")
        return found


_C = TypeVar("_C", bound=Config)


def demo(recipe: str = "") -> dict[str, Any]:
    """examples/demo.toml, or a recipe's, with its files found from any working directory."""

    def located(text: str) -> str:
        return str(ROOT / text) if text.startswith("examples/") and Path.cwd() != ROOT else text

    name = f"demo/{recipe}.toml" if recipe else "demo.toml"
    path = ROOT / "examples" / name
    return tree_map_only(str, located, parsing.read_toml(str(path))) if path.exists() else {}


def _inherited(cls: type[Config], checkpoint: str, out: str | None) -> dict[str, Any]:
    """The defaults of a branch: its own config once it has begun, and before that the config of the original run."""
    require(out, "--ckpt.branch-from needs --out, for the new run")
    own = RunFolder(Path(out or "").expanduser())
    is_checkpoint = has_weights(own) or read_info(Path(checkpoint).expanduser())
    advice = "name a step that RUN/checkpoints/ has kept (--ckpt.keep-top-k -1 keeps all)"
    require(is_checkpoint, f"--ckpt.branch-from {checkpoint} is no checkpoint; {advice}")
    folder = own if has_weights(own) and config_path(own).exists() else trunk_of(Path(checkpoint))
    path = config_path(folder)
    stored = parsing.read_toml(str(path)) if path.exists() else {}
    if others := stored.keys() - {option.name for option in fields(cls)}:
        recipes = [f"python -m recipes.{name}" for name in others if (ROOT / "recipes" / f"{name}.py").exists()]
        advice = f"branch it with {recipes[0] if recipes else 'the command that trained it'}"
        raise UserError(f"{folder.root} was trained by another recipe; {advice}, or give its weights to --model.source")
    return stored


def _fallback(given: Config) -> dict[str, Any]:
    """A command line that names no data gets the demo. An evaluation leaves the demo's run folder alone."""
    if given.ckpt.branch_from and not given.val.only:
        return _inherited(type(given), given.ckpt.branch_from, given.out)
    if given.data.train or (given.val.only and given.data.val):
        return {}
    defaults = demo(given.recipe)
    if given.val.only:
        defaults.pop("out", None)
    if given.lora.rank or given.lora.adapter:  # the demo's rate is for training in full
        defaults.get("optim", {}).pop("lr", None)
    return defaults


def parse(cls: type[_C], argv: Sequence[str]) -> _C:
    """The config that a command line describes. If it names no training data, the demo gives the defaults."""
    config = parsing.parse(cls, argv, _fallback)
    parsing.refuse_ignored(config, argv)
    return config


def _evaluation_name(config: Config) -> str:
    """The name includes the model, since models are compared by evaluating them on the same data."""
    entries = config.data.val or config.data.train
    require(entries, "name the data to evaluate on with --data.val")
    model = re.sub(r"[^\w.-]+", "_", config.lora.adapter or config.model.source)[-100:].strip("._")
    return "-".join(filter(None, [model, config.model.quantize, short_name(entries[0])]))


def run_folder(config: Config) -> Path:
    """--out, or else a folder in runs/ that is named after the data."""
    if config.val.only:
        name = f"evaluate/{_evaluation_name(config)}"
    else:
        require(config.data.train, "name the data to train on with --data.train")
        name = short_name(config.data.train[0]) or "run"
    suffix = f"-{config.recipe}" if config.recipe else ""
    return Path(config.out or f"runs/{name}{suffix}").expanduser()
