"""A model's image processor, from transformers: the pixels that its tower takes, and the tokens that stand for them.

SmolVLM cuts a picture into square tiles, with as many tokens for each. Qwen keeps its shape, as a grid of tokens.
"""

import json
from functools import cached_property
from typing import Any, NamedTuple

from torch import Tensor

from puretune import hf
from layers.pictures import Picture
from puretune.images import sources
from puretune.template import Chat, encode
from safeio import UserError, require, to_json

_TILED = {"idefics3": "Idefics3ImageProcessorPil", "smolvlm": "SmolVLMImageProcessorPil"}
_GRIDDED = dict.fromkeys(["qwen2_5_vl", "qwen3_vl", "qwen3_5", "qwen3_5_moe"], "Qwen2VLImageProcessorPil")
MODEL_TYPES = (*_TILED, *_GRIDDED)


class Layout(NamedTuple):
    ids: list[int]  # in place of the one token that a template writes for the picture
    columns: int  # as a Picture has them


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
    """The image processor's. As in transformers, the newer place for them comes first."""
    return source.json("processor_config.json").get("image_processor") or source.json("preprocessor_config.json")


def with_image_settings(source: hf.Source, tiles: bool, most_pixels: int | None) -> hf.Source:
    """The source with these in its files. So checkpoints and the export see pictures as training did."""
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
    """It opens transformers' only when it meets the first picture."""

    def __init__(self, source: hf.Source, chat: Chat) -> None:
        self.source, self.chat = source, chat
        self.is_tiled = model_type(source) in _TILED
        self._layouts: dict[tuple[int, int], Layout] = {}

    @cached_property
    def config(self) -> Any:
        """The model's, with transformers' defaults."""
        return import_transformers().AutoConfig.for_model(**json.loads(self.source.files["config.json"]))

    @cached_property
    def _theirs(self) -> Any:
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
        return self._theirs(images, do_convert_rgb=True, return_tensors="pt", **options)

    def _tiles(self, image: Any) -> Layout:
        """Row by row, each tile after its name; and then the whole picture, at the size of one tile."""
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
        """It follows from the size alone, so a blank picture is processed, once for each size."""
        from PIL import Image

        if (width, height) not in self._layouts:
            blank = Image.new("RGB", (width, height))
            self._layouts[width, height] = self._tiles(blank) if self.is_tiled else self._grid(blank)
        return self._layouts[width, height]

    def picture(self, source: str) -> Picture:
        """Read and check all of it, so that a bad one shows before training."""
        content, token = sources.read(source), self.config.image_token_id
        image = sources.decode(content, source)
        # A run that was begun when such pictures came out white must notice that its data is no longer the same.
        digest = sources.digest(content) + (sources.SCALED if sources.SCALED in image.info else "")
        width, height = image.size
        try:
            ids, columns = self.layout(width, height)
        except ValueError as error:
            raise UserError(f"the model's image processor refuses {sources.name_of(source)}: {error}") from None
        return Picture(digest, width, height, token, ids.count(token), columns, source)

    def pixels(self, *pictures: Picture) -> dict[str, Tensor]:
        """The tower's arguments."""
        images = []
        for picture in pictures:
            content = sources.read(picture.source)
            is_the_same = picture.digest.startswith(sources.digest(content))
            require(is_the_same, f"{sources.name_of(picture.source)} has changed since the run began")
            images.append(sources.decode(content, picture.source))
        return dict(self._process(images))
