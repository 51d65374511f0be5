"""Images as tokens: a pretrained encoder's patches, projected to the decoder's width as in LLaVA."""

from collections.abc import Callable

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from trainer_config import Architecture


def patch_count(arch: Architecture) -> int:
    """Tokens per image."""
    return (arch.image_size // arch.vision["config"]["patch_size"]) ** 2 if arch.vision else 0


class Vision(nn.Module):
    """The image encoder, and the two layers that turn its patches into the decoder's inputs."""

    def __init__(self, arch: Architecture, linear: Callable[..., nn.Linear]) -> None:
        from transformers import AutoConfig, AutoModel

        super().__init__()
        assert arch.vision is not None
        config = AutoConfig.for_model(**arch.vision["config"])
        self.patches = patch_count(arch)
        with torch.device("cpu"):  # some encoders have buffers that only their constructor can fill
            self.encoder = AutoModel.from_config(config, dtype=torch.float32)
        self.linear_1 = linear(arch, config.hidden_size, arch.n_embd, bias=True, name="vision.linear_1")
        self.linear_2 = linear(arch, arch.n_embd, arch.n_embd, bias=True, name="vision.linear_2")

    def forward(self, x: Tensor, pixels: Tensor, slots: Tensor) -> Tensor:
        """Put the patches of `pixels` (images, 3, size, size) at the flat positions `slots` of x (B, T, C).

        A batch without images brings one blank image and no slots, so that every rank runs the same layers.
        """
        states = self.encoder(
            pixel_values=pixels.to(self.linear_1.weight.dtype), output_hidden_states=True
        ).hidden_states
        patches = self.linear_2(F.gelu(self.linear_1(states[-1][:, -self.patches :]))).flatten(0, 1)
        return x.flatten(0, 1).index_copy(0, slots, patches[: len(slots)].to(x.dtype)).view(x.shape)
