"""For verify.py: a row with pictures as transformers' tokenizer and model take it."""

import json
from collections.abc import Callable
from functools import partial
from typing import Any

import numpy as np
import torch
from torch import Tensor

from layers.pictures import Pictures, placed
from pack import Row, Tokens
from puretune.images.marking import expanded, render_with_parts
from puretune.images.processing import Processor
from puretune.images.records import take_pictures
from puretune.rows import Conversation, Fields, parse


def conversation(
    processor: Processor, row: Row, fields: Fields, render: Any
) -> tuple[Conversation, Callable[..., str]]:
    """The row's turns, and `render` giving them to the template with image parts."""
    said = parse(take_pictures(json.loads(row.record), processor.mark)[0], fields)
    assert not isinstance(said, str)
    marks = sum(message["content"].count(processor.mark) for message in said.messages)
    return said, partial(render_with_parts, render, processor.mark, len(row.pictures) - marks)


def with_picture_tokens(processor: Processor, ids: list[int], pictures: Pictures) -> list[int]:
    """These are ours on both sides, since Qwen's whole processor needs torchvision. The model checks their number."""
    return expanded(processor, Tokens(np.array(ids), np.zeros(len(ids), bool)), pictures)[0].ids.tolist()


def model_inputs(processor: Processor, ids: np.ndarray, pictures: Pictures) -> dict[str, Tensor]:
    """All but the ids."""
    shown = [picture for picture, _ in placed(ids, pictures)]
    if not shown:
        return {}
    inputs = processor.pixels(*shown)
    if not processor.is_tiled:
        inputs["mm_token_type_ids"] = torch.tensor(ids[None] == shown[0].token, dtype=torch.long)
    return inputs
