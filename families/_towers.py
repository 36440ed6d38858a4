"""Describe the text decoder of a model that also has towers for images or sound. An export keeps those towers."""

from collections.abc import Callable
from dataclasses import replace

from families import Config, setting, supported
from layers.decoder import Arch
from layers.weight_names import TEXT_PREFIX

# For the models that are published in LLaVA's layout: the towers' tensors, and what the files call the decoder's.
LLAVA_TOWERS = ("vision_tower.*", "multi_modal_projector.*", "model.vision_tower.*", "model.multi_modal_projector.*")
LLAVA_NAMES = ((TEXT_PREFIX, "language_model.model."), ("lm_head", "language_model.lm_head"))


def text_decoder(
    config: Config,
    describe: Callable[[Config], Arch],
    towers: tuple[str, ...],
    kind: str = "",
    prefix: str = TEXT_PREFIX,
) -> Arch:
    """`describe` reads the text_config, whose model_type must be `kind`. `towers` match the towers' tensor names."""
    text = setting(config, "text_config", dict)
    kind = kind or f"{config['model_type']}_text"
    supported(setting(text, "model_type", str, kind) == kind, f"a text_config of type {text.get('model_type')!r}")
    arch = describe(text)
    return replace(
        arch,
        tied=setting(config, "tie_word_embeddings", bool, arch.tied),
        names={local: _with_prefix(name, prefix) for local, name in arch.names.items()},
        carried=(*(_with_prefix(name, prefix) for name in arch.carried), *towers),
        aliases=(),
    )


def _with_prefix(name: str, prefix: str) -> str:
    return prefix + name.removeprefix("model.") if name.startswith("model.") else name
