"""LightningModules, losses and calibration."""
