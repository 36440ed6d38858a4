"""Choose an export's dtype. A small update is lost if the trained weights are rounded back to the source's 16 bits."""

import torch

from puretune.hf.source import Source, in_pieces
from safeio import say

_MOST_LOST = 0.1


def _error_and_update(model: Source, start: Source | None) -> tuple[float, float]:
    """Two norms over all weights: of what rounding would change, and of what training has changed since `start`."""
    error = update = 0.0
    for name in [name for name in model.shapes if name not in model.dtypes]:
        was = start.shapes.get(name) if start else None
        for rows in in_pieces(min(model.shapes[name], was or model.shapes[name])):  # a vocabulary may have grown
            weight = model.read(name, rows)
            error += float((weight - weight.to(getattr(torch, model.dtype))).square().nansum())
            if start and was is not None:
                update += float((weight - start.read(name, rows)).square().nansum())
    return error**0.5, update**0.5


def export_dtype(model: Source, start: Source | None) -> str:
    """The source's dtype, unless rounding to it would lose over a tenth of the update, or that cannot be measured."""
    if model.dtype == "float32":
        return "float32"
    error, update = _error_and_update(model, start)
    if error <= _MOST_LOST * update:
        return model.dtype
    lost = f"would lose {error / max(update, error):.0%} of what training changed"
    unknown = "may lose what training changed, and the weights from before training are not at hand to tell"
    say(f"The export is float32, because rounding to {model.dtype} {lost if start else unknown}.")
    return "float32"
