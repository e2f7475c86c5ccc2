"""An array among the metrics, as an image for TensorBoard and W&B."""

import numpy as np
import torch
from torch import Tensor

from onefile_rl.errors import UsageError


def as_image(tag: str, image: Tensor) -> np.ndarray:
    """[height, width, channels] in bytes. Other numbers run from 0 to 1, or are scaled to fit if they go further."""
    if image.ndim not in (2, 3):
        raise UsageError(f"the metric {tag} has the shape {tuple(image.shape)}: give a number, [T, N] or one image")
    image = torch.atleast_3d(image)
    is_rgba = image.shape[-1] == 4 and image.dtype == torch.uint8
    image = image.movedim(0, -1) if len(image) < image.shape[-1] else image  # the shorter end holds the channels
    if image.shape[-1] != 3 and not is_rgba:
        image = torch.cat(image.split(1, -1), 1)  # side by side
    if image.dtype != torch.uint8:
        image = image.float().nan_to_num(0, 0, 0)
        low, high = image.min().clamp(max=0), image.max().clamp(min=1)
        image = (255 * (image - low) / (high - low)).round().byte()
    return image.numpy().copy()
