"""The plain implementations that the product is timed against.

As a script, this is the baseline of the whole command: python benchmarks/baselines.py DICOM_DIRECTORY
"""

import sys
from collections.abc import Callable
from pathlib import Path

import numpy as np
import pydicom


def load_with_pydicom(directory: Path) -> np.ndarray:
    """Return the (slices, rows, columns) float32 Hounsfield units of the series in `directory`."""
    images = sorted(map(pydicom.dcmread, directory.iterdir()), key=lambda image: image.ImagePositionPatient[2])
    slices = (image.pixel_array * float(image.RescaleSlope) + float(image.RescaleIntercept) for image in images)
    return np.stack([hu.astype(np.float32) for hu in slices])


def create_resnet18_predictor(device: str = "cpu") -> Callable[[np.ndarray], np.ndarray]:
    """Return Teneggi's network on `device`, from Hounsfield units to probabilities. Random weights take equal time."""
    import torch
    import torchvision

    network = torchvision.models.resnet18(num_classes=1).eval().to(device)

    @torch.no_grad()
    def predict(hu: np.ndarray) -> np.ndarray:
        images = (torch.tensor(hu, device=device) / 80).clamp(0, 1)[:, None].repeat(1, 3, 1, 1)
        return network((images - 0.45) / 0.225).sigmoid().cpu().numpy()

    return predict


if __name__ == "__main__":
    print(create_resnet18_predictor()(load_with_pydicom(Path(sys.argv[1]))).max())
