"""What a stage's function declares about itself, so that the trainer can count on it.

The declaration is an attribute of the function. A user's function that wraps one of ours therefore declares nothing.
"""

from collections.abc import Callable
from typing import Any, Literal, NamedTuple, TypeVar

_F = TypeVar("_F")


class Traits(NamedTuple):
    mixes_dtypes: bool = False  # it takes a float32 carry and float32 norms beside bfloat16 matrices
    runs_on_meta: bool = False  # it needs no real numbers, and keeps no tensor between calls
    head: Literal["logprobs", "logits", "scores"] | None = None  # it is model.py's last stage, in this form


BUILT_IN = Traits(mixes_dtypes=True, runs_on_meta=True)


def declare(traits: Traits) -> Callable[[_F], _F]:
    def with_traits(function: Any) -> Any:
        function.traits = traits
        return function

    return with_traits


def traits_of(function: Any) -> Traits:
    """A `partial` has the traits of its function."""
    declared = [getattr(one, "traits", None) for one in (function, getattr(function, "func", None))]
    return next((traits for traits in declared if isinstance(traits, Traits)), Traits())
