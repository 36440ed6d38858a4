"""The image tower as a stage before the embedding. It runs transformers' module on our weights.

As a separate stage, a frozen tower costs nothing in the backward pass, even under --remat.

Shapes: F the tokens of a batch's distinct pictures, D width, L levels. The first level replaces the
embeddings. Qwen3-VL has more levels, from inside its tower, which are added to the outputs of the first blocks.
"""

from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch import Tensor

from puretune import hf
from grad import Batch, Carry, Params, Stage
from layers.pictures import Picture
from layers.traits import BUILT_IN, declare, traits_of
from puretune.hf import storage
from puretune.images.processing import MODEL_TYPES, Processor, is_installed, model_type
from puretune.template import Chat
from safeio import require

_PREFIX = "model."  # begins the name of every weight in the module that holds the tower and the decoder
_REMEMBERED_BYTES = 2**28
_Features = Callable[[Params, Picture], Tensor]


def _skeleton(config: Any) -> Any:
    """transformers' model without its weights. Calling it gives a picture's features."""
    from transformers import AutoModel

    with torch.device("meta"):
        module = AutoModel.from_config(config).eval()
    if hasattr(module, "visual"):  # Qwen's tower has frequencies that no file stores
        module.visual.rotary_emb = type(module.visual.rotary_emb)(config.vision_config)
    module.forward = module.get_image_features
    return module


def _features(module: Any, processor: Processor, p: Params, picture: Picture) -> Tensor:
    """One picture at a time, so that its result never depends on its neighbours."""
    device = next(iter(p.values())).device
    pixels = {name: tensor.to(device) for name, tensor in processor.pixels(picture).items()}
    output = torch.func.functional_call(module, p, kwargs=pixels, tie_weights=False)
    levels = [output.pooler_output, *(output.get("deepstack_features") or [])]
    return torch.stack([level[0] for level in levels], dim=1)


def _remembered(features: _Features, memory: dict[Picture, Tensor], p: Params, picture: Picture) -> Tensor:
    """Cache a frozen tower's results, which the next micro-batch, a reference model or the sampler may need again."""
    if torch.is_grad_enabled():  # a tensor that is made under a torch.func transform must not outlive it
        return features(p, picture)
    if picture not in memory:
        while sum(kept.nbytes for kept in memory.values()) > _REMEMBERED_BYTES:
            del memory[next(iter(memory))]  # the oldest
        memory[picture] = features(p, picture)
    return memory[picture]


@declare(BUILT_IN)
def _see(features: _Features, p: Params, _: None, batch: Batch) -> Tensor:
    seen = [features(p, picture) for picture in batch.get("pictures", [])]
    return torch.cat(seen) if seen else next(iter(p.values())).new_zeros(0)


def _embed(text: Stage, p: Params, features_FLD: Tensor, batch: Batch) -> Carry:
    x_TD = text.fn(p, None, batch)
    if not batch.get("pictures"):
        return x_TD
    places = batch["picture_places"]
    first, *deeper = features_FLD[batch["picture_rows"]].to(x_TD.dtype).unbind(1)
    x_TD = x_TD.index_copy(0, places, first)
    added = [torch.zeros_like(x_TD).index_copy(0, places, level) for level in deeper]
    return {"x": x_TD, "added": added} if added else x_TD


def _read(text: hf.Model, source: hf.Source, stored_as: storage.StoredAs, name: str, rows: slice) -> Tensor:
    return text.read(name, rows) if name in text.shapes else source.read(str(stored_as.get(name, name)), rows)


def _keeps(processor: Processor) -> float:
    """For each patch, SmolVLM's tower keeps 0.9 times its matrices' inputs and outputs, and Qwen's up to 1.5 times."""
    if processor.is_tiled:
        return 0.9 * processor.config.scale_factor**2
    return 1.5 * processor.config.vision_config.spatial_merge_size**2


def can_see(net: hf.Model) -> bool:
    """For a model of a type that takes pictures: do we have all that `with_tower` needs?"""
    has_its_weights = any("vis" in name for name in net.carried)  # "visual" or "vision_model"
    return is_installed() and has_its_weights and net.arch is not None and not net.arch.reach(2**31)


def with_tower(net: hf.Model, source: hf.Source, chat: Chat, is_frozen: bool = True) -> hf.Model:
    """Add the image tower as the first stage. Without this, the tower's weights are only copied to the export."""
    assert net.arch
    require(model_type(source) in MODEL_TYPES, f"the rows have pictures, and {source.address} cannot take any")
    processor = Processor(source, chat)
    require(not net.arch.reach(2**31), "pictures are not implemented for RoPE of the types dynamic and longrope")
    deeper = getattr(processor.config.vision_config, "deepstack_visual_indexes", ())
    has_room = len(deeper) < len(net.arch.blocks)
    require(has_room, "the model's config.json: deepstack_visual_indexes reach its last layer")

    module = _skeleton(processor.config)
    everything = {_PREFIX + name: tuple(weight.shape) for name, weight in module.named_parameters()}
    shapes = {name: shape for name, shape in everything.items() if name not in net.shapes}
    stored_as = storage.find(shapes, source.shapes, net.arch.aliases)
    stored = storage.stored_shapes(shapes, stored_as)
    for name, shape in stored.items():
        found = source.shapes.get(name, "none")
        fits = found == shape or not source.shapes  # a dry run has no weights
        require(fits, f"{source.folder}: config.json implies {name} of the shape {shape}, and there is {found}")

    features: _Features = partial(_features, module, processor)
    if is_frozen:
        features = partial(_remembered, features, {})
    tower = Stage(partial(_see, features), {name.removeprefix(_PREFIX): name for name in shapes})
    text = net.stages[0]
    embedding = Stage(declare(traits_of(text.fn))(partial(_embed, text)), text.names)
    return net._replace(
        stages=[tower, embedding, *net.stages[1:]],
        shapes={**net.shapes, **shapes},
        read=partial(_read, net, source, stored_as),
        carried=tuple(name for name in net.carried if name not in stored),
        stored_as={**net.stored_as, **stored_as},
        tower=tuple(shapes),
        tower_keeps=_keeps(processor),
    )


def with_tower_like(net: hf.Model, source: hf.Source, other: hf.Source, chat: Chat) -> hf.Model:
    """`with_tower` for a model that reads another model's tokens, as a teacher does. Their layouts must agree."""
    net, ours, theirs = with_tower(net, source, chat), Processor(source, chat), Processor(other, chat)
    are_alike = all(ours.layout(*size) == theirs.layout(*size) for size in [(48, 64), (1900, 1100)])
    require(are_alike, f"{source.address} and {other.address} give a picture different tokens")
    return net
