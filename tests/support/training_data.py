"""Write the phantom as the images and tables of training data sets."""

import numpy as np
import pandas as pd
from PIL import Image


def write_image(hu, path):
    """Save one slice in the 40/100 brain window, and return its gray levels."""
    pixels = np.rint((hu.clip(-10, 90) + 10) * 2.55).astype(np.uint8)
    path.parent.mkdir(parents=True, exist_ok=True)
    Image.fromarray(pixels).save(path, quality=90)
    return pixels


def write_table(path, /, **columns):
    pd.DataFrame(columns).to_csv(path, index=False)
    return path
