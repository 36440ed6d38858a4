"""One picture, from a file or from the row itself. Nothing is fetched, and nothing but pixels is decoded."""

import base64
import hashlib
import io
import os
from pathlib import Path
from typing import Any

import numpy as np

from puretune.images.records import Given, unwrapped
from safeio import UserError, require

EXTRA = "pictures need transformers and Pillow: pip install 'transformers>=5.27' pillow"
SCALED = "+scaled"  # in the `info` of a picture that had 16 bits
_MAX_BYTES = 2**27
_MAX_PIXELS = 2**26
_FORMATS = ("PNG", "JPEG", "WEBP", "GIF", "BMP", "TIFF")  # Pillow hands some others to a program


def source_of(given: Given, folder: str | None) -> str:
    """An absolute path, or a data URL."""
    given = unwrapped(given)
    if isinstance(given, bytes):
        return "data:;base64," + base64.b64encode(given).decode()
    require(isinstance(given, str), f"a picture should be a path, a data URL or bytes, not {given!r:.80}")
    if given.startswith("data:"):
        return given
    given = given.removeprefix("file://")  # as Qwen's tools write a path
    require("://" not in given, f"the image {given:.200} is not fetched; download it into --data.image-folder")
    root = Path(os.path.abspath(os.path.expanduser(folder or ".")))
    path = Path(os.path.abspath(root / given))
    require(not folder or path.is_relative_to(root), f"the image {given:.200} lies outside --data.image-folder {root}")
    return str(path)


def as_png(image: Any) -> bytes:
    """Of Pillow's Image."""
    file = io.BytesIO()
    (image if image.mode in ("1", "L", "LA", "P", "RGB", "RGBA", "I;16") else image.convert("RGB")).save(file, "PNG")
    return file.getvalue()


def name_of(source: str) -> str:
    return "the image inside the row" if source.startswith("data:") else f"the image {source:.300}"


def read(source: str) -> bytes:
    try:
        if source.startswith("data:"):
            header, _, encoded = source.partition(",")
            require(header.endswith(";base64"), "a picture's data URL should be in base64")
            return base64.b64decode(encoded)
        path = Path(source)
        require(path.is_file(), f"cannot read {name_of(source)}: there is no such file (see --data.image-folder)")
        require(path.stat().st_size <= _MAX_BYTES, f"{name_of(source)} is over the limit of {_MAX_BYTES:,} bytes")
        return path.read_bytes()
    except (OSError, ValueError) as error:
        raise UserError(f"cannot read {name_of(source)}: {error}") from None


def digest(content: bytes) -> str:
    return hashlib.sha256(content).hexdigest()[:32]


def _with_8_bits(image: Any) -> Any:
    """On the way to RGB, Pillow turns every value above 255 into white."""
    from PIL import Image

    if image.mode.startswith("I;16"):
        scaled = Image.fromarray((np.asarray(image) >> 8).astype(np.uint8))  # as it reads 16-bit colour
        scaled.info[SCALED] = True
        return scaled
    if image.mode in ("I", "F"):
        least, most = image.getextrema()
        is_as_bytes = least >= 0 and most <= 255 and (image.mode == "I" or most > 1)
        require(is_as_bytes, "its 32-bit values do not say what is black and what is white; save it with 8 or 16 bits")
    return image


def decode(content: bytes, source: str) -> Any:
    """All of the picture, turned upright, as Pillow's Image."""
    try:
        from PIL import Image, ImageOps
    except ImportError:
        raise UserError(EXTRA) from None
    try:
        image = Image.open(io.BytesIO(content), formats=_FORMATS)
        width, height = image.size
        require(width * height <= _MAX_PIXELS, f"{width} x {height} is over the limit of {_MAX_PIXELS:,} pixels")
        image.load()
        return _with_8_bits(ImageOps.exif_transpose(image))
    except Image.UnidentifiedImageError:
        raise UserError(f"cannot read {name_of(source)}: it is none of {', '.join(_FORMATS)}") from None
    except Exception as error:  # each of Pillow's decoders has errors of its own
        raise UserError(f"cannot read {name_of(source)}: {error}") from None
