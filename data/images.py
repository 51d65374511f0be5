"""Images named by chat rows: checking them, and turning them into the encoder's input."""

from pathlib import Path
from typing import Any

import numpy as np
import torch
from PIL import Image, ImageOps
from torch import Tensor

from data.batch import Example
from data.order import Batch
from data.readers import BadRow
from data.tokenizer import IMAGE, Tokenizer
from layers.vision import patch_count
from trainer_config import Architecture
from utils import UserError


def open_image(path: Path) -> Any:
    """Upright and in RGB, with white behind what is transparent."""
    try:
        with Image.open(path) as image:
            upright = ImageOps.exif_transpose(image)
            if upright.mode.startswith("I"):  # 16 bits of grey, which converting would clip
                upright = Image.fromarray((np.asarray(upright) >> 8).astype(np.uint8))
            white = Image.new("RGBA", upright.size, "white")
            return Image.alpha_composite(white, upright.convert("RGBA")).convert("RGB")
    except (OSError, SyntaxError, ValueError, Image.DecompressionBombError) as error:
        raise BadRow(f"the image {path} cannot be read ({getattr(error, 'strerror', None) or error})") from None


def attach_images(example: Example, names: list, marks: int, file: Path, image_id: int, patches: int) -> Example:
    """With each image's token once per patch. Paths are taken from the folder of the file that names them."""
    paths = [file.parent / str(name) for name in names]
    if marks != len(paths):
        raise BadRow(f"{len(paths)} images, but {marks} {IMAGE} marks in the messages")
    is_image = example.ids == image_id
    paths = paths[: is_image.sum()]  # an example may end before its conversation does
    for path in paths:
        open_image(path)  # to check it
    repeats = np.where(is_image, patches, 1)
    return Example(example.ids.repeat(repeats), (example.weights * ~is_image).repeat(repeats), paths)


def load_pixels(paths: list[Path], arch: Architecture) -> Tensor:
    """(images, 3, size, size); one blank image if there are none."""
    assert arch.vision is not None
    size = (arch.image_size, arch.image_size)
    if not paths:
        return torch.zeros(1, 3, *size)
    pixels = torch.from_numpy(np.stack([open_image(path).resize(size) for path in paths])) / 255  # bicubic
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
    prompt = Example(np.array(ids), np.zeros(len(ids)))
    prompt = attach_images(prompt, names, ids.count(image), Path(), image, patch_count(arch))
    ids = prompt.ids.tolist()
    if len(ids) > arch.block_size:
        raise UserError(f"the images and text take {len(ids)} of {arch.block_size} positions; shorten the text")
    slots = (torch.tensor(ids, device=device) == image).nonzero()[:, 0]
    return ids, (load_pixels(prompt.images, arch).to(device), slots)
