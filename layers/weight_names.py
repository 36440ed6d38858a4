"""What a weight's name says of it. An adapter's two matrices are named as PEFT names them."""

from collections.abc import Iterable

SCORE = "score.weight"  # a reward model's head
TEXT_PREFIX = "model.language_model."  # of the decoder's weights, in a model that has a tower too
_DOWN, _UP = ".lora_A.weight", ".lora_B.weight"


def lora_names(module: str) -> tuple[str, str]:
    """The names of a module's adapter: A, which projects down to the rank, and B, which projects up again."""
    return module + _DOWN, module + _UP


def is_lora(name: str) -> bool:
    return ".lora_" in name


def adapted_modules(names: Iterable[str]) -> list[str]:
    """The modules whose adapter is among these weights."""
    return [name.removesuffix(_DOWN) for name in names if name.endswith(_DOWN)]


def is_routed(module: str) -> bool:
    """A block keeps all its routed experts in two weights. Each of the two gets an adapter, as a module does."""
    return module.endswith((".experts.gate_up_proj", ".experts.down_proj"))


def weight_of(module: str) -> str:
    return module if is_routed(module) else f"{module}.weight"
