"""Structured pruning of a ConvNeXt's MLPs, by Optimal Brain Surgeon (Hassibi and Stork 1993) on whole hidden units.

Head CT excites few of the directions that ImageNet needs, so most of a unit is a linear function of the others.
"""

import math
from collections.abc import Iterable

import torch
from torch import Tensor, nn
from torch.nn import functional

from napari_dgpmil.models.nn.attention_cnn import ConvNeXtAttention

BACKGROUND_WEIGHT = 0.1  # of a pixel without evidence of hemorrhage; uniform evidence adds 1
DAMPING = 1e-4  # of the mean diagonal of a Gram matrix


@torch.no_grad()
def prune_mlps(encoder: ConvNeXtAttention, batches: Iterable[Tensor], mlp_ratio: int) -> None:
    """Keep `mlp_ratio` hidden units per channel in each block of `encoder`, with the least error on image `batches`."""
    for block, gram in zip(encoder.blocks, _compute_gram_matrices(encoder.eval(), batches), strict=True):
        first, second = block.mlp.fc1, block.mlp.fc2
        weights = torch.cat([second.weight, second.bias[:, None]], dim=1).double()
        is_kept = _remove_units(weights, gram, block.gamma.double(), mlp_ratio * second.out_features)
        first.weight, first.bias = nn.Parameter(first.weight[is_kept]), nn.Parameter(first.bias[is_kept])
        second.weight = nn.Parameter(weights[:, :-1][:, is_kept].float())
        second.bias.copy_(weights[:, -1])
        first.out_features = second.in_features = len(first.bias)


def _compute_gram_matrices(encoder: ConvNeXtAttention, batches: Iterable[Tensor]) -> list[Tensor]:
    """Return each block's (units + 1, units + 1) second moments of its hidden units and a constant."""
    activations: list[Tensor] = []  # each (slices, rows, columns, units)
    layers = [block.mlp.fc2 for block in encoder.blocks]
    hooks = [layer.register_forward_pre_hook(lambda _, inputs: activations.append(inputs[0])) for layer in layers]
    grams = [layer.weight.new_zeros((layer.in_features + 1,) * 2, dtype=torch.float64) for layer in layers]
    for images in batches:
        activations.clear()
        maps = encoder.encode(images).activation_map[:, None]
        # Lesions cover few pixels, so pixels are weighted by their share of the slice's evidence.
        weights = BACKGROUND_WEIGHT + (maps.flatten(1).softmax(dim=1).view_as(maps) * maps[0].numel()).sqrt()
        for gram, values in zip(grams, activations, strict=True):
            scales = functional.interpolate(weights, values.shape[1:3], mode="area")[:, 0, ..., None].sqrt()
            rows = (functional.pad(values, (0, 1), value=1) * scales).flatten(0, 2)
            gram += rows.T @ rows
    for hook in hooks:
        hook.remove()
    return grams


def _remove_units(weights: Tensor, gram: Tensor, output_scales: Tensor, kept_count: int) -> Tensor:
    """Return the (units,) mask of the kept units, and refit (outputs, units + 1) `weights` to them in place."""
    damping = DAMPING * gram.diag()[:-1].mean()
    inverse = torch.linalg.inv(gram + damping * torch.eye(len(gram), device=gram.device))
    is_kept = torch.ones(len(gram) - 1, dtype=torch.bool, device=gram.device)
    for _ in range(len(is_kept) - kept_count):
        errors = output_scales.square() @ weights.square() / inverse.diag()
        unit = errors[:-1].where(is_kept, math.inf).argmin()
        is_kept[unit] = False
        regression = inverse[unit] / inverse[unit, unit]
        weights.addr_(weights[:, unit].clone(), regression, alpha=-1)
        inverse.addr_(inverse[unit].clone(), regression, alpha=-1)
    return is_kept
