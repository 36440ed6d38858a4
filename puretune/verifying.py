"""Compare our token ids, loss and gradient with those of transformers, for verify.py."""

import json
import math
import re
from dataclasses import replace
from datetime import date
from functools import partial
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

import ckpt
import data
import grad
import parallel
from puretune import hf, launch, options, quantized, rows
from grad import Params
from layers.weight_names import adapted_modules, is_lora, lora_names
from pack import Row
from puretune.hf.peft_folder import is_adapter
from puretune.images import marking, processing
from puretune.images.processing import Processor
from puretune.job import Job, plan
from puretune.template import decode
from puretune.template.sandbox import with_parts
from safeio import import_extra, read_json, require, say

_ROWS = 4
# The relative limits for the loss and for the gradient. In bfloat16 the two sides round in different places.
_TOLERANCES = {torch.float32: (1e-4, 1e-3), torch.bfloat16: (2e-2, 2e-1)}
_Ids = list[list[int]]
_transformers = partial(import_extra, "transformers", "verify.py", "'transformers>=5'")


class Check(NamedTuple):
    name: str
    ours: float
    theirs: float
    difference: float
    limit: float


def _render(tokenizer: Any, variables: dict[str, Any], messages: Any, tools: Any, prompt: bool, own: Any) -> str:
    variables = {**variables, **own, "add_generation_prompt": prompt}
    return tokenizer.apply_chat_template(messages, tools=tools, tokenize=False, **variables)


def _renderings(config: data.DataConfig, tokenizer: Any, processor: Processor, row: Row) -> tuple[_Ids, _Ids]:
    """transformers' ids for the conversation up to each reply, since a template may hide earlier reasoning; and for
    each prompt with which those do not begin, since the reply is trained after the prompt."""
    record = json.loads(row.record)
    today = date.fromisoformat(config.date or "")
    variables = {"chat_template": processor.chat.template, "strftime_now": today.strftime, **config.template_vars}
    render: Any = partial(_render, tokenizer, variables)
    if processor.is_tiled:  # SmolVLM's templates are written for lists of parts
        render = partial(with_parts, render)
    said: rows.Conversation | str = ""
    if row.pictures:
        said, render = marking.conversation(processor, row, config.fields, render)
    elif record:
        said = rows.parse(record, config.fields)

    def ids_of(texts: list[str]) -> _Ids:
        found = [tokenizer(text, add_special_tokens=False)["input_ids"] for text in texts]
        return [processing.with_picture_tokens(processor, ids, row.pictures) if row.pictures else ids for ids in found]

    if isinstance(said, str):
        return ids_of([decode(processor.chat, sequence.ids.tolist()) for sequence in row.sequences]), []
    messages, tools, _, own = said
    places = [i for i, message in enumerate(messages) if i and message["role"] == "assistant"]
    wholes = ids_of([render(messages[: i + 1], tools, False, own) for i in [*places, len(messages)]])
    prompts = ids_of([render(messages[:i], tools, True, own) for i in places])
    return wholes, [prompt for prompt, whole in zip(prompts, wholes, strict=False) if whole[: len(prompt)] != prompt]


def _check_ids(config: data.DataConfig, processor: Processor, chosen: list[Row]) -> Check:
    """Each of our sequences must be a prefix of one of transformers', since ours may have been truncated."""
    tokenizer = _transformers().AutoTokenizer.from_pretrained(processor.source.folder, trust_remote_code=False)
    total, agreed = 0, 0
    for row in chosen:
        wholes, prompts = _renderings(config, tokenizer, processor, row)
        for ids in (sequence.ids.tolist() for sequence in row.sequences):
            total += len(ids)
            follows_a_prompt = any(ids[: len(prompt)] == prompt[: len(ids)] for prompt in prompts)
            if follows_a_prompt or any(theirs[: len(ids)] == ids for theirs in wholes):
                agreed += len(ids)
            else:
                say(f"{row.file}, line {row.line}: transformers has other token ids; --dryrun shows ours")
    return Check("token ids", total, agreed, 1 - agreed / total, 0)


def _our_gradient(job: Job, chosen: list[Row]) -> tuple[float, Params, Params]:
    """The mean loss and its gradient as a training step computes them, and the adapters' weights."""
    net = job.net
    params = hf.load_weights(net, net.shapes, job.world, job.dtype)
    adapters = {name: weight for name, weight in params.items() if is_lora(name)}
    for _, up in map(lora_names, adapted_modules(adapters)):
        adapters[up].normal_(std=0.01)  # B starts at 0, which would leave A no gradient to compare
    batches, remat = job.deal(chosen), job.remat()
    sums, _, grads = grad.value_and_grad(net.stages, params, job.trained, batches, remat=remat, transport=job.transport)
    return float(sums["loss"] / sums["count"]), {name: g.cpu() / sums["count"] for name, g in grads.items()}, adapters


def _four_bit_config(job: Job, source: hf.Source) -> Any:
    """transformers would quantize every linear layer, and so has to be told which ones we leave unquantized."""
    shapes = {**source.shapes, **job.net.shapes}
    packed = {*source.packed, *job.net.packed}
    whole = {name.removesuffix(".weight") for name in shapes if name not in packed}
    return _transformers().BitsAndBytesConfig(
        load_in_4bit=True,
        bnb_4bit_quant_type="nf4",
        bnb_4bit_compute_dtype=job.dtype,
        llm_int8_skip_modules=["lm_head", *(f".*{re.escape(name)}$" for name in whole)],
    )


def _plain_four_bit_linear(layer: Any, x: Tensor) -> Tensor:
    """A 4-bit layer's product, with its weight looked up in bitsandbytes' table.

    With AVX-512, bitsandbytes' CPU kernels round to bfloat16, or are wrong where a row ends inside a block.
    """
    state, codes = layer.weight.quant_state, layer.weight.data.view(torch.uint8).flatten()
    scales = state.absmax
    if state.nested:
        scales = quantized.library().dequantize_blockwise(scales, state.state2) + state.offset
    count = math.prod(state.shape)
    numbers = state.code[torch.stack([codes >> 4, codes & 15], 1).flatten()[:count].long()]
    weight = (numbers * scales.repeat_interleave(state.blocksize)[:count]).view(state.shape)
    return F.linear(x, weight.to(x.dtype), None if layer.bias is None else layer.bias.to(x.dtype))


def _load_reference(job: Job, source: hf.Source) -> Any:
    """Load the model in transformers with its eager kernels, the only ones that are right for every family."""
    assert source.folder
    transformers, config = _transformers(), read_json(source.folder / "config.json")
    has_tower = "text_config" in config or "vision_config" in config
    auto = transformers.AutoModelForImageTextToText if has_tower else transformers.AutoModelForCausalLM
    settings = {"attn_implementation": "eager", "experts_implementation": "eager", "dtype": job.dtype}
    if quantized.method_of(config) == "mxfp4":
        settings["quantization_config"] = transformers.Mxfp4Config(dequantize=True)
    elif source.packed and not config.get("quantization_config"):
        settings["quantization_config"] = _four_bit_config(job, source)
    module = auto.from_pretrained(source.folder, use_safetensors=True, trust_remote_code=False, **settings)
    for layer in module.modules():
        if type(layer).__name__ == "Linear4bit":
            layer.compute_dtype = job.dtype  # a quantized checkpoint may name another dtype
            if job.world.device.type == "cpu":
                layer.forward = partial(_plain_four_bit_linear, layer)
    return module


def _add_adapter(down: Tensor, up: Tensor, scale: float, _: Any, inputs: tuple[Tensor], output: Tensor) -> Tensor:
    return output + scale * F.linear(F.linear(inputs[0], down), up)


def _reference_gradient(job: Job, processor: Processor, chosen: list[Row], adapters: Params) -> tuple[float, Params]:
    module, device = _load_reference(job, processor.source), job.world.device
    module.to(device).eval().requires_grad_(False)
    for layer in adapted_modules(adapters):
        down, up = (adapters[name] for name in lora_names(layer))
        module.get_submodule(layer).register_forward_hook(partial(_add_adapter, down, up, job.config.lora.scale))
    trained = {name: adapters[name] if name in adapters else module.get_parameter(name) for name in job.trained}
    for weight in trained.values():
        weight.requires_grad_()

    # Shortest first, because transformers' dynamic RoPE remembers the longest sequence that it has seen.
    sequences = [(sequence, row.pictures) for row in chosen for sequence in row.sequences]
    count, total = sum(int(sequence.trained[1:].sum()) for sequence, _ in sequences), 0.0
    for sequence, pictures in sorted(sequences, key=lambda pair: len(pair[0].ids)):
        seen = {name: x.to(device) for name, x in processing.model_inputs(processor, sequence.ids, pictures).items()}
        ids = torch.tensor(sequence.ids, dtype=torch.long, device=device)
        is_target = torch.tensor(sequence.trained[1:], device=device)
        logits = module(input_ids=ids[None], use_cache=False, **seen).logits[0, :-1][is_target]
        loss = F.cross_entropy(logits.float(), ids[1:][is_target], reduction="sum") / count
        loss.backward()
        total += loss.item()
    return total, {name: torch.zeros(()) if w.grad is None else w.grad.cpu() for name, w in trained.items()}


def _norm(parts: list[Tensor]) -> float:
    return float(torch.stack(parts).norm())


def compare(config: options.Config) -> list[Check]:
    _transformers()
    require(not config.dryrun, "verify.py needs the weights, so it takes no --dryrun")
    require(not config.model.balance_loss, "verify.py compares the plain loss; leave out --model.balance-loss")
    is_changed = config.lora.adapter or config.model.add_tokens
    require(not is_changed, "verify.py takes neither --lora.adapter nor --model.add-tokens; verify the run's export")
    launch.configure_process(config)
    config = replace(config, data=replace(config.data, date=config.data.date or str(date.today())))  # for both sides
    job = plan(replace(config, model=replace(config.model, learn_stop=False)))  # transformers has no such rows
    require(job.world.size == 1, "verify.py runs in one process")
    is_loadable = job.source.folder and not ckpt.is_checkpoint(job.source.folder) and not is_adapter(job.source.folder)
    require(is_loadable, f"transformers cannot load {config.model.source}; give --model.source an export")
    packs_experts = any(".experts." in name for name in job.source.packed)
    require(not packs_experts, "transformers does not keep experts in 4 bits; verify this model unquantized")
    unpacked = job.source.packed.keys() & job.trained
    require(not unpacked, "transformers cannot train a 4-bit matrix; verify.py needs --lora.rank, and them all frozen")
    chosen = data.batch_at(job.sets["train"], _ROWS, None, 1)
    say(f"{len(chosen)} rows, in {parallel.dtype_name(job.dtype)} on {job.world.device}")

    processor = Processor(job.source, job.tokenizer)  # used only for rows with pictures
    ids = _check_ids(config.data, processor, chosen)
    torch.manual_seed(config.seed)
    our_loss, ours, adapters = _our_gradient(job, chosen)
    their_loss, theirs = _reference_gradient(job, processor, chosen, adapters)
    our_norm, their_norm = (_norm([g.float().norm() for g in grads.values()]) for grads in (ours, theirs))
    gaps = {name: (ours[name] - theirs[name]).norm() for name in ours}
    loss_limit, gradient_limit = _TOLERANCES[job.dtype]
    gradient = Check("gradient", our_norm, their_norm, _norm(list(gaps.values())) / their_norm, gradient_limit)
    if gradient.difference > gradient.limit:
        say(f"The gradients are furthest apart in {max(gaps, key=lambda name: float(gaps[name]))}")
    return [ids, Check("loss", our_loss, their_loss, abs(our_loss / their_loss - 1), loss_limit), gradient]
