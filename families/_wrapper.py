"""A model with towers for images or sound, as its text decoder. The towers are carried along into the export."""

from collections.abc import Callable
from dataclasses import replace

from families import Config, setting, supported
from layers.decoder import Arch
from layers.weight_names import TEXT_PREFIX

# Of the models that are published in LLaVA's layout
LLAVA_TOWERS = ("vision_tower.*", "multi_modal_projector.*", "model.vision_tower.*", "model.multi_modal_projector.*")
LLAVA_NAMES = ((TEXT_PREFIX, "language_model.model."), ("lm_head", "language_model.lm_head"))


def text_decoder(
    config: Config,
    describe: Callable[[Config], Arch],
    towers: tuple[str, ...],
    kind: str = "",
    prefix: str = TEXT_PREFIX,
) -> Arch:
    """`describe` reads the text's settings, whose model_type is `kind`. `towers` are patterns for the other tensors."""
    text = setting(config, "text_config", dict)
    kind = kind or f"{config['model_type']}_text"
    supported(setting(text, "model_type", str, kind) == kind, f"a text_config of type {text.get('model_type')!r}")
    arch = describe(text)
    return replace(
        arch,
        tied=setting(config, "tie_word_embeddings", bool, arch.tied),
        names={local: _moved(name, prefix) for local, name in arch.names.items()},
        carried=(*(_moved(name, prefix) for name in arch.carried), *towers),
        aliases=(),
    )


def _moved(name: str, prefix: str) -> str:
    return prefix + name.removeprefix("model.") if name.startswith("model.") else name
