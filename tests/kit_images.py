"""Tiny models that have tokens and a processor for pictures."""

import kit
import torch
import transformers
from tokenizers import pre_tokenizers

# family -> its template among TRL's, and its processor
FAMILIES = {
    "idefics3": ("idefics3", "Idefics3Processor"),
    "smolvlm": ("smolvlm", "Idefics3Processor"),  # its own writes the same, and needs a package for videos
    "qwen2_5_vl": ("qwen2_5_vl", "Qwen2_5_VLProcessor"),
    "qwen3_vl": ("qwen3_vl", "Qwen3VLProcessor"),
    "qwen3_5": ("qwen3_5_nothink", "Qwen3VLProcessor"),
    "qwen3_5_moe": ("qwen3_5_nothink", "Qwen3VLProcessor"),
}
SMOL_TOKENS = ["<image>", "<fake_token_around_image>", "<end_of_utterance>", "<global-img>"]
QWEN_TOKENS = ["<|image_pad|>", "<|vision_start|>", "<|vision_end|>", "<|video_pad|>"]


def image_processor(family):
    if family.startswith("qwen"):
        return transformers.Qwen2VLImageProcessorPil(patch_size=2, min_pixels=16, max_pixels=400)
    kind = transformers.Idefics3ImageProcessorPil if family == "idefics3" else transformers.SmolVLMImageProcessorPil
    return kind(size={"longest_edge": 32}, max_image_size={"longest_edge": 16})


def save_seeing(family, blind, folder):
    template = (kit.TEMPLATES / f"{FAMILIES[family][0]}.jinja").read_text()
    tokenizer = kit.make_tokenizer(QWEN_TOKENS if "qwen" in family else SMOL_TOKENS, template)
    if family.startswith("qwen3_5"):  # as Qwen's own does, it keeps the blank line that ends a prompt in one piece
        blank_lines, backend = pre_tokenizers.Split("\n\n", "isolated"), tokenizer.backend_tokenizer
        backend.pre_tokenizer = pre_tokenizers.Sequence([blank_lines, backend.pre_tokenizer])
    tokenizer.save_pretrained(folder)
    first = transformers.AutoTokenizer.from_pretrained(folder).vocab_size
    config = transformers.AutoConfig.from_pretrained(blind)
    config.text_config.vocab_size, config.image_token_id = first + 4, first
    if "qwen" in family:
        config.vision_start_token_id, config.vision_end_token_id = first + 1, first + 2
    torch.manual_seed(0)
    model = transformers.AutoModelForImageTextToText.from_config(config)
    for weight in model.parameters():
        weight.data += 0.2 * torch.randn_like(weight)
    model.save_pretrained(folder)
    image_processor(family).save_pretrained(folder)
