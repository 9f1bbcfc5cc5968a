"""The bundled encoder's losses. Labels are (slices, 6): any hemorrhage, then SUBTYPES; -1 is unknown."""

import torch
from torch import Tensor, nn
from torch.nn import functional
from torch.nn.functional import binary_cross_entropy_with_logits as cross_entropy

from napari_dgpmil.models.nn.attention_cnn import NetworkOutput

from .config import BAG_SIZE

LABEL_SMOOTHING = 0.02
SUBTYPE_WEIGHT = 0.5  # of each subtype's loss, relative to that of any hemorrhage
MIN_LESION_PIXEL_COUNT = 16  # at half the image size: about 20 mm²


def compute_classification_loss(output: NetworkOutput, labels: Tensor, bag_classifier: nn.Module) -> Tensor:
    """Cross-entropy of slices, of subtypes and, to train the attention, of bags of BAG_SIZE slices."""
    targets = labels.clamp(min=0) * (1 - LABEL_SMOOTHING)
    label_losses = (cross_entropy(output.logits, targets, reduction="none") * (labels >= 0)).mean(dim=0)
    # The noisy sort makes some bags negative, some mixed and some positive.
    bags = (labels[:, 0] * 0.6 + torch.rand_like(labels[:, 0])).argsort().view(-1, BAG_SIZE)
    attention = output.attention_logits[bags].softmax(dim=1)
    bag_logits = bag_classifier((attention[..., None] * output.features[bags]).sum(dim=1))[:, 0]
    bag_loss = cross_entropy(bag_logits.float(), labels[bags, 0].amax(dim=1))
    return label_losses[0] + SUBTYPE_WEIGHT * label_losses[1:].sum() + 0.1 * bag_loss


def compute_localization_loss(output: NetworkOutput, labels: Tensor, masks: Tensor, has_mask: Tensor) -> Tensor:
    """Patch and pixel losses against `masks`, (slices, 1, size / 2, size / 2), on the slices with `has_mask`.

    A positive slice without a mask must only hold MIN_LESION_PIXEL_COUNT lesion pixels somewhere.
    """
    assert output.patch_logits is not None and output.mask_logits is not None
    is_segmented = has_mask & (labels[:, 0] == 1)
    coverage = functional.avg_pool2d(masks, 8)[:, 0]
    patch_targets = (coverage / (0.7 * coverage.amax(dim=(1, 2), keepdim=True)).clamp(1e-3, 0.2)).clamp(0, 1)
    patch_losses = cross_entropy(output.patch_logits[..., 0], patch_targets, reduction="none").sum(dim=(1, 2))
    patch_losses = is_segmented * patch_losses / (patch_targets.sum(dim=(1, 2)) + 2)
    mask_losses = (2 * is_segmented + 0.1 * has_mask) * _compute_mask_losses(output.mask_logits, masks)
    top_logits = output.mask_logits.flatten(1).topk(MIN_LESION_PIXEL_COUNT).values.mean(dim=1)
    return (0.25 * patch_losses + mask_losses + 0.1 * ~has_mask * functional.softplus(-top_logits)).mean()


def _compute_mask_losses(mask_logits: Tensor, targets: Tensor) -> Tensor:
    """Return (slices,) pixel cross-entropy plus soft Dice loss."""
    mask_logits, targets = mask_logits.flatten(1), targets.flatten(1)
    probability = mask_logits.sigmoid()
    dice = (2 * (probability * targets).sum(dim=1) + 8) / ((probability.square() + targets.square()).sum(dim=1) + 8)
    return 10 * cross_entropy(mask_logits, targets, reduction="none").mean(dim=1) + 1 - dice
