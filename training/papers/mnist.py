"""López-Pérez 2022's bags of MNIST digits, in which a 1 is positive."""

from collections.abc import Iterator
from functools import partial
from pathlib import Path

import numpy as np
from sklearn.decomposition import PCA

from ..data.features import Bags
from ..data.records import DataError
from ..recipes.configs import GPConfig
from ..recipes.paper_gp import train_paper_gp
from .study import Measurement, Study, measure_gp

COMPONENT_COUNT = 30
DGPMIL_SETTINGS = {"width": "7", "gp_epochs": "15", "gp_rate": "0.01", "standardise": "false"}


def build_mnist_bags(pixels: np.ndarray, digits: np.ndarray, rng: np.random.Generator) -> Bags:
    """Bag j joins the j-th group of 10 to 29 other `digits` with the j-th group of 1 to 9 ones, if there is one."""
    bag_indices = np.zeros(len(digits), np.int64)
    for mask, min_size, max_size in ((digits != 1, 10, 29), (digits == 1, 1, 9)):
        order = rng.permutation(np.flatnonzero(mask))
        sizes = np.r_[rng.integers(1, 5), rng.integers(min_size, max_size + 1, len(order))]
        bag_indices[order] = np.searchsorted(sizes.cumsum(), np.arange(len(order)), side="right")
    labels = (digits == 1).astype(int)
    return Bags(pixels, bag_indices, (np.bincount(bag_indices, labels) > 0).astype(int), labels)


def run_on_mnist(path: Path, study: Study) -> Iterator[Measurement]:
    """Train and test each GP of `study` on the principal components and on the raw pixels of the file `path`."""
    try:
        with np.load(path) as file:
            raw = [file[f"x_{name}"].reshape(-1, 784).astype(np.float32) / 255 for name in ("train", "test")]
            digits = [file[f"y_{name}"] for name in ("train", "test")]
    except (KeyError, ValueError) as error:
        raise DataError(f"{path} must be an .npz file of x_train, y_train, x_test and y_test.") from error
    pca = PCA(COMPONENT_COUNT, random_state=0).fit(raw[0])

    def measure(name: str, data: str, config: GPConfig, features: list[np.ndarray]) -> Iterator[Measurement]:
        rng = np.random.default_rng(study.run.seed)
        train, test = (build_mnist_bags(*pair, rng) for pair in zip(features, digits, strict=True))
        return measure_gp(name, train_paper_gp(train, config, study.run)[0], {data: test})

    for data, features in (("mnist PCA", [pca.transform(pixels) for pixels in raw]), ("mnist raw", raw)):
        for name in study.design.gps:
            config = study.get_recipe(GPConfig, name, **({} if name == "vgpmil" else DGPMIL_SETTINGS))
            yield from study.measure_once((name, data, config), partial(measure, name, data, config, features))
