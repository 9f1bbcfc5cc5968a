"""López-Pérez 2022's GPs, on a feature table or on a network's features."""

import numpy as np
import torch

from napari_dgpmil.models.nn.dgpmil import DGPMIL
from napari_dgpmil.models.nn.torch_model import build_module
from napari_dgpmil.models.nn.vgpmil import VGPMIL
from napari_dgpmil.models.spec import ModuleConfig

from ..data.features import Bags
from ..engine.gp_fit import GPSchedule, fit_dgpmil, fit_vgpmil
from ..run_config import RunConfig
from .configs import GPConfig

PAPER_SLICE_COUNT = 35_000  # approximately, in López-Pérez's 1,000 training scans


def train_paper_gp(bags: Bags, config: GPConfig, run: RunConfig) -> tuple[DGPMIL | VGPMIL, ModuleConfig]:
    """Fit the GP of `config` to the bag labels of `bags`. Returns it, and its module_config for a ModelSpec."""
    torch.manual_seed(run.seed)
    point_count = config.inducing_point_count
    module_config: dict[str, object] = {"input_dim": bags.features.shape[1], "inducing_point_count": point_count}
    if config.layer_count == 1:
        minority_count = int(np.bincount(bags.bag_labels[bags.bag_indices]).min())
        module_config |= {"kind": "vgpmil", "inducing_point_count": 2 * min(point_count // 2, minority_count)}
    else:
        module_config |= {"kind": "dgpmil", "hidden_dims": [config.hidden_dim] * (config.layer_count - 1)}
    gp = build_module(module_config)
    if config.standardize:
        gp.input_mean.copy_(torch.from_numpy(bags.features.mean(axis=0)))
        gp.input_scale.copy_(torch.from_numpy(bags.features.std(axis=0) + 1e-8))
    if isinstance(gp, VGPMIL):
        fit_vgpmil(gp, bags, config.iteration_count, run.seed)
    else:
        # Fewer slices give fewer steps per epoch, so the fit converges only with a higher learning rate.
        learning_rate = config.gp_learning_rate * min(max(PAPER_SLICE_COUNT / len(bags.features), 1), 10)
        fit_dgpmil(gp, bags, GPSchedule(config.gp_epoch_count, learning_rate), f"DGPMIL{config.layer_count}", run)
    return gp, module_config
