"""Images named by chat rows: checking them, and turning them into the encoder's input."""

from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor

from data.batch import Example
from data.order import Batch
from data.readers import BadRow
from data.tokenizer import IMAGE, Tokenizer
from layers.vision import patch_count
from trainer_config import Architecture
from utils import UserError, require


def open_image(path: Path) -> Any:
    """Upright and in RGB, with white behind what is transparent."""
    pillow, operations = require("PIL.Image"), require("PIL.ImageOps")
    try:
        with pillow.open(path) as image:
            upright = operations.exif_transpose(image)
            if upright.mode.startswith("I"):  # 16 bits of grey, which converting would clip
                upright = pillow.fromarray((np.asarray(upright) >> 8).astype(np.uint8))
            white = pillow.new("RGBA", upright.size, "white")
            return pillow.alpha_composite(white, upright.convert("RGBA")).convert("RGB")
    except (OSError, SyntaxError, ValueError, pillow.DecompressionBombError) as error:
        raise BadRow(f"the image {path} cannot be read ({getattr(error, 'strerror', None) or error})") from None


def expand(ids: np.ndarray, image_id: int, patches: int) -> np.ndarray:
    """Indices into `ids` that repeat each image's token once per patch."""
    return np.repeat(np.arange(len(ids)), np.where(ids == image_id, patches, 1))


def attach_images(example: Example, names: list, marks: int, file: Path, image_id: int, patches: int) -> Example:
    """Paths are taken from the folder of the file that names them. Each image is decoded once now, to check it."""
    paths = [file.parent / str(name) for name in names]
    if marks != len(paths):
        raise BadRow(f"{len(paths)} images, but {marks} {IMAGE} marks in the messages")
    paths = paths[: int((example.ids == image_id).sum())]  # an example may end before its conversation does
    for path in paths:
        open_image(path)
    index = expand(example.ids, image_id, patches)
    return Example(example.ids[index], (example.weights * (example.ids != image_id))[index], paths)


def load_pixels(paths: list[Path], arch: Architecture) -> Tensor:
    """(images, 3, size, size); one blank image if there are none."""
    assert arch.vision is not None
    size = (arch.image_size, arch.image_size)
    if not paths:
        return torch.zeros(1, 3, *size)
    bicubic = require("PIL.Image").Resampling.BICUBIC
    pixels = torch.from_numpy(np.stack([open_image(path).resize(size, bicubic) for path in paths])) / 255
    return ((pixels - torch.tensor(arch.vision["mean"])) / torch.tensor(arch.vision["std"])).permute(0, 3, 1, 2)


def batch_images(examples: list[Example], batch: Batch, image_id: int, arch: Architecture) -> tuple[Tensor, Tensor]:
    """The pixels of the examples' images, and the flat positions in `batch` that their patches take."""
    slots = (batch.inputs["ids"].flatten() == image_id).nonzero()[:, 0]
    in_order = batch.extra["sequence"][slots].argsort(stable=True)  # that of the examples, as the images are
    return load_pixels([path for example in examples for path in example.images], arch), slots[in_order]


def with_images(
    ids: list[int], names: list[str], tokenizer: Tokenizer, arch: Architecture, device: torch.device
) -> tuple:
    """A prompt with room for its images, and those as the model takes them."""
    image = tokenizer.added[IMAGE]
    if ids.count(image) != len(names):
        raise UserError(f"the prompt needs one {IMAGE} for each image")
    ids = [ids[index] for index in expand(np.array(ids), image, patch_count(arch))]
    if len(ids) > arch.block_size:
        raise UserError(f"the images and text take {len(ids)} of {arch.block_size} positions; shorten the text")
    slots = (torch.tensor(ids, device=device) == image).nonzero()[:, 0]
    return ids, (load_pixels(list(map(Path, names)), arch).to(device), slots)
