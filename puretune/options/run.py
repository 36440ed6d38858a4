"""The options of a run that belong to no group."""

from dataclasses import dataclass, field
from typing import Any, Literal

from tyro.conf import Suppress

from safeio import require


@dataclass(frozen=True)
class RunConfig:
    out: str | None = None
    """The run folder; the same command with the same folder resumes. None: runs/NAME_OF_THE_DATA."""
    seed: int = 0
    """Seed for the order of the rows and for fresh weights."""
    epochs: int = 1
    """Passes over the training data."""
    max_steps: int | None = None
    """Train for this many steps, whatever --epochs says."""
    batch_size: int = 8
    """Rows in each update, over all processes."""
    micro_tokens: int | None = None
    """Tokens computed at once; it sets the memory used, never the result. None: on a GPU, the most that fits."""
    dtype: Literal["auto", "float32", "bfloat16"] = "auto"
    """The type to compute in; trained weights are always kept in float32. auto: bfloat16 on a GPU or AMX."""
    remat: bool = False
    """Recompute each block in the backward pass: far less memory, about a third more time."""
    compile: bool = False
    """Compile the block with torch.compile."""
    shard: bool = False
    """Under torchrun, split weights, gradients and optimizer state over the processes."""
    hooks: tuple[str, ...] = ()
    """Your own hooks, each FILE.py:NAME or MODULE:NAME."""
    dryrun: bool = False
    """Check everything and show what would be trained, without loading weights."""
    deterministic: bool = False
    """Use deterministic algorithms, with no compiling and no background loading."""
    debugger: bool = False
    """Make rank 0 wait for debugpy on 127.0.0.1:3002."""
    custom: Suppress[dict[str, Any]] = field(default_factory=dict)
    memory_gb: float | None = field(default=None, kw_only=True)
    """The memory of each device, for --dryrun and the choice of --micro-tokens. None: this machine's."""
    shard_over: int | None = field(default=None, kw_only=True)
    """With --shard: split over groups of N processes, such as one machine's, each with a copy. None: over all."""
    plain: bool = field(default=False, kw_only=True)
    """Use only the plain formulas: no hand-written pullback, fused kernel or graph. It takes more time and memory."""

    def __post_init__(self) -> None:
        require(self.shard or self.shard_over is None, "--shard-over needs --shard")
        require(
            not (self.plain and self.compile), "--plain turns every fast path off, so it does not go with --compile"
        )
        for name in ("epochs", "max_steps", "batch_size", "micro_tokens", "shard_over"):
            value = getattr(self, name)
            require(value is None or value >= 1, f"--{name.replace('_', '-')} must be at least 1")
        require(0 <= self.seed < 2**32, "--seed must be from 0 to 2**32 - 1")
        require(self.memory_gb is None or self.memory_gb > 0, "--memory-gb must be above 0")
