"""Draw each row's next token from its logits, by the row's own settings and random number.

Shapes: S rows, V vocabulary, R the likeliest tokens, in order.
"""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from layers.fast.fusing import fused
from layers.fast.on_cpu import in_c
from puretune.decoding.requests import SampleConfig

_ALL = 2**30  # as a top-k
_COLDEST = 1e-6  # a lower temperature counts as 0, since the logits could overflow


class Needs(NamedTuple):
    """The work that at least one row needs."""

    tempering: bool
    likeliest: bool
    ranking: int  # of how many tokens


def settings(configs: Sequence[SampleConfig], rows: int) -> tuple[np.ndarray, Needs]:
    """Each row's temperature, top-p and top-k, as (S, 3). The rows that pad a batch are like the first ones."""
    each = [
        (one.temperature * (one.temperature >= _COLDEST), one.top_p, min(one.top_k or _ALL, _ALL)) for one in configs
    ]
    needs = Needs(
        tempering=any(temperature not in (0, 1) for temperature, _, _ in each),
        likeliest=any(temperature == 0 for temperature, _, _ in each),
        ranking=max((top_k for _, top_p, top_k in each if top_p < 1 or top_k < _ALL), default=0),
    )
    return np.resize(np.array(each, np.float32), (rows, 3)), needs


def _place_reached(weights: Tensor, uniforms_S1: Tensor) -> Tensor:
    """Where each row's cumulative distribution reaches its random number."""
    cumulative = weights.cumsum(-1)
    return torch.searchsorted(cumulative, uniforms_S1 * cumulative[:, -1:]).clamp(max=weights.shape[1] - 1)


def _mean(probabilities_SV: Tensor, logits_SV: Tensor) -> Tensor:
    return (probabilities_SV * logits_SV).nansum(-1, keepdim=True)


@in_c
def draw_by_temperature(settings_S3: Tensor, logits_SV: Tensor, uniforms_S1: Tensor) -> Tensor:
    """A fast path, for rows that need nothing else."""
    logprobs_SV = (logits_SV / settings_S3[:, :1]).log_softmax(-1)
    probabilities_SV = logprobs_SV.exp()
    ids_S1 = _place_reached(probabilities_SV, uniforms_S1)
    entropies_S1 = -probabilities_SV.mul_(logprobs_SV.clamp_(min=-1e30)).sum(1, keepdim=True)  # a masked token adds 0
    return torch.cat([ids_S1, entropies_S1, logprobs_SV.gather(1, ids_S1)], 1)


def draw(logits_SV: Tensor, uniforms_S1: Tensor, settings_S3: Tensor, needs: Needs, fast: bool) -> Tensor:
    """(S, 3): the id, the entropy and the id's log-probability, both before top-k and top-p."""
    if fast and logits_SV.is_cpu and not (needs.ranking or needs.likeliest):
        return draw_by_temperature(settings_S3, logits_SV, uniforms_S1)
    temperature_S1, top_p_S1, top_k_S1 = settings_S3.split(1, 1)
    if needs.tempering:
        logits_SV = logits_SV / temperature_S1.masked_fill(temperature_S1 == 0, 1)
    probabilities_SV = logits_SV.softmax(-1)
    ids_S1 = _place_reached(probabilities_SV, uniforms_S1)
    if needs.ranking:
        ranked_SR, ids_SR = probabilities_SV.topk(min(needs.ranking, logits_SV.shape[1]))
        ranked_SR *= torch.arange(ranked_SR.shape[1], device=ranked_SR.device) < top_k_S1
        cumulative_SR = ranked_SR.cumsum(-1)
        ranked_SR *= cumulative_SR - ranked_SR < top_p_S1 * cumulative_SR[:, -1:]
        is_ranked_S1 = (top_p_S1 < 1) | (top_k_S1 < _ALL)
        ids_S1 = torch.where(is_ranked_S1, ids_SR.gather(1, _place_reached(ranked_SR, uniforms_S1)), ids_S1)
    if needs.likeliest:
        ids_S1 = torch.where(temperature_S1 == 0, logits_SV.argmax(-1, keepdim=True), ids_S1)

    logprobs_S1 = probabilities_SV.gather(1, ids_S1).clamp(min=torch.finfo(torch.float32).tiny).log()
    logsumexp_S1 = logits_SV.gather(1, ids_S1) - logprobs_S1
    entropies_S1 = logsumexp_S1 - (fused(_mean) if fast else _mean)(probabilities_SV, logits_SV)
    return torch.cat([ids_S1, entropies_S1.clamp(min=0), logprobs_S1], 1)
