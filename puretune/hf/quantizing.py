"""Which of a model's weights --model.quantize rounds to four bits: the blocks' projections, and their experts."""

from functools import partial

from torch import Tensor

import model
from layers.decoder import Arch
from layers.weight_names import adapted_modules
from puretune.hf import storage
from puretune.hf.fingerprints import fingerprint
from puretune.hf.source import Source, architecture
from puretune.quantized import four_bits


def _matrices(arch: Arch) -> model.Shapes:
    shapes = model.layout(arch, model.LoraConfig(rank=1))[1]
    projections = {f"{module}.weight" for module in adapted_modules(shapes)}
    are_experts = {name for name, shape in shapes.items() if ".experts." in name and len(shape) == 3}
    return {name: shape for name, shape in shapes.items() if name in projections or name in are_experts}


def quantized(source: Source) -> Source:
    """The model as it is in NF4. One that is in four bits already stays as it is."""
    four_bits.library()
    if source.packed:
        return source
    arch = architecture(source)
    matrices = _matrices(arch)
    stored = storage.stored_shapes(matrices, storage.find(matrices, source.shapes, arch.aliases))
    transposed = arch.blocks[0].transposed
    packed = {name: four_bits.rounding(partial(source.read, name), shape, transposed) for name, shape in stored.items()}

    def read(name: str, rows: slice) -> Tensor:
        return four_bits.read(packed[name], rows) if name in packed else source.read(name, rows)

    return source._replace(read=read, packed=packed, known_as=partial(fingerprint, source))
