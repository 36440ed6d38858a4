"""Fine-tune a vision-language model on LLaVA-format rows: `image` and `conversations`, or `images` and `messages`.

    python examples/images.py --model.source HuggingFaceTB/SmolVLM-256M-Instruct \\
        --data.train train.json --data.val val.json -- custom.image_folder=pictures

custom.tiles=false shows the model each picture once, rather than in up to 17 tiles. That is far faster, and you then
pass do_image_splitting=False to the processor when you use the model.
"""

import re
import sys
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

sys.path.insert(0, str(Path(__file__).resolve().parent.parent))

import transformers
from PIL import Image, ImageOps
from puretune.examples.any_model import transformers_model
from puretune.pack import Tokens
from puretune.safeio import UserError, require

from puretune import chat, hf, rows, train
from puretune.template import Chat, Message, decode

PLACEHOLDER = "<image>"


def open_images(folder: Path, record: dict[str, Any]) -> list[Image.Image]:
    names, images = record.get("images") or record.get("image") or [], []
    for name in names if isinstance(names, list) else [names]:
        try:
            images.append(ImageOps.exif_transpose(Image.open(folder / str(name))).convert("RGB"))
        except (OSError, Image.DecompressionBombError) as error:
            raise UserError(f"cannot read the image {folder / str(name)}: {error}") from error
    return images


def as_parts(message: Message) -> Message:
    pieces = filter(None, re.split(rf"\s*({PLACEHOLDER})\s*", message["content"]))
    return message | {
        "content": [{"type": "image"} if p == PLACEHOLDER else {"type": "text", "text": p} for p in pieces]
    }


def run(config: train.Config) -> None:
    source = hf.open_source(config.model, download_weights=False)
    processor = transformers.AutoProcessor.from_pretrained(source.folder, trust_remote_code=False)
    process = partial(processor, do_image_splitting=config.custom.get("tiles", True), return_tensors="pt")
    images_of = partial(open_images, Path(config.custom.get("image_folder", ".")))

    def encode(tokenizer: Chat, record: Any) -> list[Tokens]:
        require(isinstance(record, dict), "a row should be an object")
        said = rows.parse({key: value for key, value in record.items() if key not in ("image", "images")})
        if isinstance(said, str):
            raise UserError("the row has no conversation")
        images, places = images_of(record), sum(message["content"].count(PLACEHOLDER) for message in said.messages)
        if not places:
            first = next(message for message in said.messages if message["role"] != "system")
            first["content"] = PLACEHOLDER * len(images) + first["content"]
        require(places in (0, len(images)), f"the row has {len(images)} image(s) but {places} {PLACEHOLDER} mark(s)")
        messages = [as_parts(message) for message in said.messages]
        # The processor turns each mark into that image's run of tokens. They are all in prompts, so none is trained.
        runs = [decode(tokenizer, process(text=PLACEHOLDER, images=[image])["input_ids"][0]) for image in images]

        def render(turns: int, prompt: bool = False) -> str:
            supply = iter(runs)
            return re.sub(PLACEHOLDER, lambda _: next(supply), tokenizer.render(messages[:turns], None, prompt))

        replies = [i for i, trained in enumerate(said.trained) if trained and i]
        spans = [(len(render(i, prompt=True)), len(render(i + 1).removesuffix(tokenizer.trailer))) for i in replies]
        return chat.tokenize(tokenizer, [chat.Marked(render(len(messages)), spans)])

    def pixels(record: Any) -> dict[str, Any]:
        images = images_of(record)
        inputs = process(text=PLACEHOLDER * len(images), images=images) if images else {}
        return {name: tensor for name, tensor in inputs.items() if name.startswith("pixel")}

    model = partial(transformers_model, auto_class=transformers.AutoModelForImageTextToText, other_inputs=pixels)
    whole_rows = replace(config.data, overlong="drop")  # a cut could fall inside an image
    train.train(replace(config, data=whole_rows), model=model, encode=encode)


if __name__ == "__main__":
    train.main(run)
