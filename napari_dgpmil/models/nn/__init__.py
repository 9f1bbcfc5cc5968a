"""Torch modules: encoders, Gaussian processes and ONNX export."""
