"""Train any transformers language model, as a single stage, through `torch.func.functional_call`.

    python examples/any_model.py --model.source google/gemma-3-270m-it --data.train my.jsonl

LoRA adapts every linear layer but the head. docs/hacking.md lists what this path gives up.
"""

import json
import sys
from collections.abc import Callable
from functools import cache, partial
from itertools import chain
from pathlib import Path
from typing import Any

sys.path.insert(0, str(Path(__file__).resolve().parent.parent))

import torch
import transformers
from puretune.grad import Batch, Params, Stage
from puretune.safeio import UserError, require
from torch import Tensor
from torch.nn import Linear
from transformers.core_model_loading import revert_weight_conversion

from puretune import export, hf, model, pack, train


def as_stored(module: Any, source: hf.Source) -> tuple[dict[str, str], tuple[str, ...]]:
    """The weights that have another name in the source; and its tensors that are no weights, such as a tower's."""
    weights = module.named_parameters(remove_duplicate=False)
    stand_ins = {name: weight.to("meta") for name, weight in weights if ".lora_" not in name}
    stored = revert_weight_conversion(module, stand_ins)
    name_of = {id(weight): name for name, weight in stand_ins.items()}
    renamed = {name_of[id(weight)]: name for name, weight in stored.items() if name_of.get(id(weight), name) != name}
    prefix = module.base_model_prefix  # old files leave it out
    return renamed, tuple(name for name in source.shapes if name not in stored and f"{prefix}.{name}" not in stored)


def add_adapters(module: Any, lora: model.LoraConfig) -> None:
    """Give each targeted linear layer a lora_A and a lora_B, as PEFT does, and add their product to its output."""
    head = module.get_output_embeddings()
    linears = {name: layer for name, layer in module.named_modules() if type(layer) is Linear and layer is not head}
    kinds = {name.split(".")[-1] for name in linears}
    require(kinds and set(lora.targets) <= kinds, f"--lora.targets: this model's linear layers are {sorted(kinds)}")

    def adapted(layer: Any, inputs: tuple[Tensor, ...], output: Tensor) -> Tensor:
        return output + lora.scale * layer.lora_B(layer.lora_A(inputs[0]))

    for name, layer in linears.items():
        if not lora.targets or name.split(".")[-1] in lora.targets:
            layer.lora_A = Linear(layer.in_features, lora.rank, bias=False, device="meta")
            layer.lora_B = Linear(lora.rank, layer.out_features, bias=False, device="meta")
            layer.register_forward_hook(adapted)


def transformers_model(
    config: train.Config,
    source: hf.Source,
    device: torch.device,
    auto_class: Any = transformers.AutoModelForCausalLM,
    other_inputs: Callable[[Any], dict[str, Tensor]] = lambda record: {},
) -> hf.Model:
    """`other_inputs` gives what a row needs besides its tokens, from the row as it is in its file."""
    try:
        with torch.device("meta"):
            skeleton = auto_class.from_config(
                transformers.AutoConfig.from_pretrained(str(source.folder), trust_remote_code=False)
            )
    except ValueError as error:
        raise UserError(f"transformers cannot build {config.model.source}: {str(error).splitlines()[0]}") from error
    if config.lora.rank:
        add_adapters(skeleton, config.lora)

    @cache
    def module() -> Any:
        """Not loaded in a dry run. It stays on the CPU: the stage is handed its weights."""
        loaded, report = auto_class.from_pretrained(
            source.folder, dtype=torch.float32, use_safetensors=True, trust_remote_code=False, output_loading_info=True
        )
        require(not report["missing_keys"], f"{config.model.source} lacks the tensors {sorted(report['missing_keys'])}")
        if config.lora.rank:
            add_adapters(loaded, config.lora)
        return loaded.eval()

    def logprobs(weights: Params, row: pack.Row, sequence: pack.Tokens) -> Tensor:
        ids = torch.tensor(sequence.ids, dtype=torch.long, device=device)
        targets = torch.tensor(sequence.trained.nonzero()[0], device=device)
        inputs = {name: tensor.to(device) for name, tensor in other_inputs(json.loads(row.record)).items()}
        inputs |= {"input_ids": ids[None], "logits_to_keep": targets - 1}
        logits = torch.func.functional_call(module(), weights, (), {**inputs, "use_cache": False}).logits[0]
        logits = logits if len(logits) == len(targets) else logits[targets - 1]  # a few models ignore logits_to_keep
        return -torch.nn.functional.cross_entropy(logits.float(), ids[targets], reduction="none")

    def stage(params: Params, _: None, batch: Batch) -> Tensor:
        weights = params | {name: buffer.to(device) for name, buffer in module().named_buffers()}
        return torch.cat([logprobs(weights, row, sequence) for row in batch["rows"] for sequence in row.sequences])

    def read(name: str, rows: slice) -> Tensor:
        if ".lora_" in name:
            return model.initial(name, shapes[name], config.seed)[rows]
        weight = module().get_parameter(name).detach()
        return weight[rows] if weight.ndim else weight

    shapes = {name: tuple(weight.shape) for name, weight in skeleton.named_parameters()}
    net = hf.Model([Stage(stage, {name: name for name in shapes})], shapes, read)
    if config.dryrun:
        return net
    stored_as, carried = as_stored(module(), source)

    def write(trained: hf.Source, folder: Path, dtype: torch.dtype) -> None:
        """transformers may hold several stored tensors as one, as it does experts, and it can take them apart."""
        merged = {name: trained.read(name, slice(None)) for name in shapes if ".lora_" not in name}
        weights = revert_weight_conversion(module(), merged)
        others = ((name, source.read(name, slice(None))) for name in carried)
        export.write_weights(chain(weights.items(), others), folder, dtype, dtypes=source.dtypes, carried=carried)

    return net._replace(write=write, stored_as=stored_as, carried=carried)


if __name__ == "__main__":
    train.main(partial(train.train, model=transformers_model))
