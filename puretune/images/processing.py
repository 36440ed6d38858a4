"""A model's image processor, from transformers: the pixels that the tower takes, and the tokens that stand for them.

SmolVLM cuts a picture into square tiles, each with the same number of tokens. Qwen makes it one grid of tokens.
"""

import json
from functools import cached_property
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from puretune import hf
from layers.pictures import Picture, Pictures, placed
from pack import Tokens
from puretune.images import sources
from puretune.template import Chat, encode
from safeio import UserError, require, to_json

_TILED = {"idefics3": "Idefics3ImageProcessorPil", "smolvlm": "SmolVLMImageProcessorPil"}
_GRIDDED = dict.fromkeys(["qwen2_5_vl", "qwen3_vl", "qwen3_5", "qwen3_5_moe"], "Qwen2VLImageProcessorPil")
MODEL_TYPES = (*_TILED, *_GRIDDED)


class Layout(NamedTuple):
    ids: list[int]  # they replace the one token that a template writes for the picture
    columns: int  # as `Picture.columns`


def import_transformers() -> Any:
    try:
        import PIL  # noqa: F401
        import transformers
    except ImportError:
        raise UserError(sources.EXTRA) from None
    return transformers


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
        self._layouts: dict[tuple[int, int], Layout] = {}

    @cached_property
    def config(self) -> Any:
        """The model's config, with transformers' defaults filled in."""
        return import_transformers().AutoConfig.for_model(**json.loads(self.source.files["config.json"]))

    @cached_property
    def _image_processor(self) -> Any:
        settings = settings_of(self.source)
        require(settings, f"{self.source.address} has no preprocessor_config.json, which pictures need")
        name = (_TILED if self.is_tiled else _GRIDDED)[self.config.model_type]
        return getattr(import_transformers(), name).from_dict(settings)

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

    def _tiles(self, image: Any) -> Layout:
        """The tiles row by row, each after a token that names it, and then the whole picture as one more tile."""
        made = self._process([image], return_row_col_info=True)
        patches = made["pixel_values"].shape[-1] // self.config.vision_config.patch_size
        tile, edge = self.token_text * (patches // self.config.scale_factor) ** 2, "<fake_token_around_image>"
        text = ""
        for row in range(1, int(made["rows"][0][0]) + 1):
            for column in range(1, int(made["cols"][0][0]) + 1):
                text += f"{edge}<row_{row}_col_{column}>{tile}"
            text += "\n"
        if text:
            text += "\n"
        return Layout(encode(self.chat, f"{text}{edge}<global-img>{tile}{edge}"), columns=0)

    def _grid(self, image: Any) -> Layout:
        patches = self._process([image])["image_grid_thw"][0, 1:]
        rows, columns = (patches // self.config.vision_config.spatial_merge_size).tolist()
        return Layout([self.config.image_token_id] * (rows * columns), columns)

    def layout(self, width: int, height: int) -> Layout:
        """A layout depends on the picture's size alone, so we process one blank picture for each size."""
        from PIL import Image

        if (width, height) not in self._layouts:
            blank = Image.new("RGB", (width, height))
            self._layouts[width, height] = self._tiles(blank) if self.is_tiled else self._grid(blank)
        return self._layouts[width, height]

    def picture(self, source: str) -> Picture:
        """Decode the whole picture now, so that a bad one is reported before training starts."""
        content, token = sources.read(source), self.config.image_token_id
        image = sources.decode(content, source)
        # Earlier releases made 16-bit pictures white. The suffix tells a run that began then that its data changed.
        digest = sources.digest(content) + (sources.SCALED if sources.SCALED in image.info else "")
        width, height = image.size
        try:
            ids, columns = self.layout(width, height)
        except ValueError as error:
            raise UserError(f"the model's image processor refuses {sources.name_of(source)}: {error}") from None
        return Picture(digest, width, height, token, ids.count(token), columns, source)

    def pixels(self, *pictures: Picture) -> dict[str, Tensor]:
        """The image tower's inputs for these pictures."""
        images = []
        for picture in pictures:
            content = sources.read(picture.source)
            is_the_same = picture.digest.startswith(sources.digest(content))
            require(is_the_same, f"{sources.name_of(picture.source)} has changed since the run began")
            images.append(sources.decode(content, picture.source))
        return dict(self._process(images))


def expanded(processor: Processor, sequence: Tokens, pictures: Pictures) -> tuple[Tokens, list[range]]:
    """Replace each picture's one token by all of its tokens, which are not trained. Also returns their spans."""
    ids, trained, spans, added = sequence.ids, sequence.trained, [], 0
    for picture, place in zip(pictures, np.flatnonzero(ids == pictures[0].token), strict=False):
        run, start = np.array(processor.layout(picture.width, picture.height).ids, np.int32), int(place) + added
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
