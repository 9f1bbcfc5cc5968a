"""Encoders, Gaussian processes and the model file. Importing this package does not import torch."""

from .model import BUNDLED_PATH, Model, load_model
from .spec import SUBTYPES, WINDOWS, ModelError

__all__ = ["BUNDLED_PATH", "SUBTYPES", "WINDOWS", "Model", "ModelError", "load_model"]
