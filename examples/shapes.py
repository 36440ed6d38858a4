"""Draw a small data set with pictures, and reward its answers. docs/images.md trains on it.

python examples/shapes.py shapes
"""

import json
import random
import sys
from pathlib import Path
from typing import Any

from PIL import Image, ImageDraw

COLOURS = ["red", "green", "blue", "orange"]
CORNERS = {"triangle": 3, "square": 4}


def draw(folder: Path, split: str, count: int) -> None:
    """Every row asks the same, so only the picture tells the answer."""
    rng, rows = random.Random(split), []
    for i in range(count):
        colour, shape = COLOURS[i % 4], list(CORNERS)[i // 4 % 2]
        image, circle = Image.new("RGB", (128, 128), "white"), [rng.randint(48, 80), rng.randint(48, 80), 44]
        ImageDraw.Draw(image).regular_polygon(circle, CORNERS[shape], fill=colour)
        image.save(folder / f"{split}{i}.png")
        rows.append({"image": f"{split}{i}.png", "question": "What is this?", "answer": f"{shape}, {colour}"})
    (folder / f"{split}.jsonl").write_text("".join(json.dumps(row) + "\n" for row in rows))


def reward(reply: str, row: dict[str, Any]) -> float:
    """Half a point each for the shape and the colour."""
    return sum(word in reply.lower() for word in row["answer"].split(", ")) / 2


if __name__ == "__main__":
    out = Path(sys.argv[1])
    out.mkdir(parents=True, exist_ok=True)
    draw(out, "train", 8)
    draw(out, "val", 8)
