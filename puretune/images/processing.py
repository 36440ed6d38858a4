"""A model's image processor, from transformers: the pixels that the tower takes, and the tokens that stand for them.

SmolVLM cuts a picture into square tiles, each with the same number of tokens. Qwen makes it one grid of tokens.
"""

import importlib.util
from functools import cache, cached_property
from typing import Any

import numpy as np
import torch
from torch import Tensor

from puretune import hf
from layers.pictures import Picture, Pictures, placed
from pack import Tokens
from puretune.images import sources
from puretune.template import Chat, encode
from safeio import as_user_error, require, to_json

_TILED = {"idefics3": "Idefics3ImageProcessorPil", "smolvlm": "SmolVLMImageProcessorPil"}
_GRIDDED = dict.fromkeys(["qwen2_5_vl", "qwen3_vl", "qwen3_5", "qwen3_5_moe"], "Qwen2VLImageProcessorPil")
MODEL_TYPES = _TILED | _GRIDDED  # each with its image processor's class


def is_installed() -> bool:
    return all(importlib.util.find_spec(name) for name in ("transformers", "PIL"))


def model_type(source: hf.Source) -> str:
    return source.json("config.json").get("model_type", "")


def settings_of(source: hf.Source) -> dict[str, Any]:
    """The image processor's settings. As in transformers, the newer processor_config.json is tried first."""
    return source.json("processor_config.json").get("image_processor") or source.json("preprocessor_config.json")


def with_image_settings(source: hf.Source, tiles: bool, most_pixels: int | None) -> hf.Source:
    """Write these options into the source's files, so that checkpoints and the export see pictures as training did."""
    if tiles and not most_pixels:
        return source
    settings = settings_of(source)
    if not tiles:
        require(model_type(source) in _TILED, f"--data.no-image-tiles is for {', '.join(_TILED)}")
        settings["do_image_splitting"] = False
    if most_pixels:
        require(model_type(source) in _GRIDDED, f"--data.image-pixels is for {', '.join(_GRIDDED)}")
        least = settings.get("min_pixels") or settings.get("size", {}).get("shortest_edge") or 1
        settings["min_pixels"], settings["max_pixels"] = min(least, most_pixels), most_pixels
        settings["size"] = {"shortest_edge": settings["min_pixels"], "longest_edge": most_pixels}
    files, newer = dict(source.files), source.json("processor_config.json")
    files["preprocessor_config.json"] = to_json(settings).encode()
    if "image_processor" in newer:
        newer["image_processor"] = settings
        files["processor_config.json"] = to_json(newer).encode()
    return source._replace(files=files)


class Processor:
    """Wraps transformers' image processor, which is loaded only when the first picture needs it."""

    def __init__(self, source: hf.Source, chat: Chat) -> None:
        self.source, self.chat = source, chat
        self.is_tiled = model_type(source) in _TILED
        self.layout = cache(self._layout)

    @cached_property
    def config(self) -> Any:
        """The model's config, with transformers' defaults filled in."""
        require(is_installed(), sources.EXTRA)
        return importlib.import_module("transformers").AutoConfig.for_model(**self.source.json("config.json"))

    @cached_property
    def _image_processor(self) -> Any:
        settings = settings_of(self.source)
        require(settings, f"{self.source.address} has no preprocessor_config.json, which pictures need")
        name = MODEL_TYPES[self.config.model_type]
        return getattr(importlib.import_module("transformers"), name).from_dict(settings)

    def _text_of(self, token: int) -> str:
        added = self.chat.tokenizer.get_added_tokens_decoder()
        require(token in added, f"the model's config.json has the id {token} for pictures, and its tokenizer has not")
        return added[token].content

    @cached_property
    def token_text(self) -> str:
        return self._text_of(self.config.image_token_id)

    @cached_property
    def mark(self) -> str:
        """What the model's template writes for an image part."""
        if self.is_tiled:
            return self.token_text
        start, end = self.config.vision_start_token_id, self.config.vision_end_token_id
        return self._text_of(start) + self.token_text + self._text_of(end)

    def _process(self, images: list[Any], **options: bool) -> Any:
        return self._image_processor(images, do_convert_rgb=True, return_tensors="pt", **options)

    def _layout(self, width: int, height: int) -> tuple[list[int], int]:
        """The ids that replace the template's one token for a picture of this size, and `Picture.columns`."""
        from PIL import Image

        blank, vision = Image.new("RGB", (width, height)), self.config.vision_config
        if not self.is_tiled:
            rows, columns = (self._process([blank])["image_grid_thw"][0, 1:] // vision.spatial_merge_size).tolist()
            return [self.config.image_token_id] * (rows * columns), columns
        # The tiles stand row by row, each after a token that names it, and then the whole picture as one more tile.
        made = self._process([blank], return_row_col_info=True)
        patches = made["pixel_values"].shape[-1] // vision.patch_size
        tile, edge = self.token_text * (patches // self.config.scale_factor) ** 2, "<fake_token_around_image>"
        rows, columns = range(1, int(made["rows"][0][0]) + 1), range(1, int(made["cols"][0][0]) + 1)
        lines = ["".join(f"{edge}<row_{row}_col_{column}>{tile}" for column in columns) + "\n" for row in rows]
        tiles = "".join(lines) + ("\n" if lines else "")
        return encode(self.chat, f"{tiles}{edge}<global-img>{tile}{edge}"), 0

    def picture(self, source: str) -> Picture:
        """Decode the whole picture now, so that a bad one is reported before training starts."""
        token = self.config.image_token_id
        image, digest = sources.load(source)
        with as_user_error(f"the model's image processor refuses {sources.name_of(source)}", ValueError):
            ids, columns = self.layout(*image.size)
        return Picture(digest, image.width, image.height, token, ids.count(token), columns, source)

    def pixels(self, *pictures: Picture) -> dict[str, Tensor]:
        """The image tower's inputs for these pictures."""
        images = []
        for picture in pictures:
            image, digest = sources.load(picture.source)
            require(digest == picture.digest, f"{sources.name_of(picture.source)} has changed since the run began")
            images.append(image)
        return dict(self._process(images))


def expanded(processor: Processor, sequence: Tokens, pictures: Pictures) -> tuple[Tokens, list[range]]:
    """Replace each picture's one token by all of its tokens, which are not trained. Also returns their spans."""
    ids, trained, spans, added = sequence.ids, sequence.trained, [], 0
    for picture, place in zip(pictures, np.flatnonzero(ids == pictures[0].token), strict=False):
        run, start = np.array(processor.layout(picture.width, picture.height)[0], np.int32), int(place) + added
        ids = np.concatenate([ids[:start], run, ids[start + 1 :]])
        trained = np.concatenate([trained[:start], np.zeros(len(run), bool), trained[start + 1 :]])
        spans.append(range(start, start + len(run)))
        added += len(run) - 1
    return Tokens(ids, trained), spans


def with_picture_tokens(processor: Processor, ids: list[int], pictures: Pictures) -> list[int]:
    """`expanded`, for ids alone. verify.py uses it on both sides, since Qwen's full processor needs torchvision."""
    return expanded(processor, Tokens(np.array(ids), np.zeros(len(ids), bool)), pictures)[0].ids.tolist()


def model_inputs(processor: Processor, ids: np.ndarray, pictures: Pictures) -> dict[str, Tensor]:
    """For verify.py: what transformers' model takes for a sequence's pictures, besides the ids."""
    shown = [picture for picture, _ in placed(ids, pictures)]
    if not shown:
        return {}
    inputs = processor.pixels(*shown)
    if not processor.is_tiled:
        inputs["mm_token_type_ids"] = torch.tensor(ids[None] == shown[0].token, dtype=torch.long)
    return inputs
