"""The typed outputs of inference. They are the same on every backend and device."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Self

import numpy as np

# The mask decoder runs only on slabs whose hemorrhage logit is at least this.
MASK_GATE_LOGIT = -3.0
# Fills the masks of the other slabs. It is finite, so that masks can be interpolated.
EMPTY_MASK_LOGIT = -30.0


@dataclass(frozen=True, eq=False, kw_only=True)
class _BackendOutput:
    device: str = "cpu"  # where it was computed
    cautions: tuple[str, ...] = ()  # such as a fallback to the CPU

    @property
    def arrays(self) -> dict[str, np.ndarray]:
        """The fields that hold arrays, by name."""
        return {name: value for name, value in vars(self).items() if isinstance(value, np.ndarray)}

    @property
    def is_finite(self) -> bool:
        """Whether no output is NaN or infinite."""
        return all(np.isfinite(array).all() for array in self.arrays.values())


@dataclass(frozen=True, eq=False)
class EncoderOutput(_BackendOutput):
    """The encoder's outputs for independent slabs. All arrays are float32."""

    features: np.ndarray  # (slabs, feature_dim)
    logits: np.ndarray  # (slabs, 1 or 6): any hemorrhage, then SUBTYPES if the encoder predicts them
    attention_logits: np.ndarray  # (slabs,) before normalization over the scan
    activation_map: np.ndarray  # (slabs, rows, columns), coarse; its positive part is Grad-CAM of the first logit
    mask_logits: np.ndarray | None = None  # (slabs, image_size / 2, image_size / 2); None without a decoder
    subtype_maps: np.ndarray | None = None  # (slabs, 5, rows, columns) patch logits of SUBTYPES, or None

    @classmethod
    def concatenate(
        cls, batches: Sequence[Mapping[str, np.ndarray]], device: str, cautions: tuple[str, ...] = ()
    ) -> Self:
        """Join `batches`, which map field names to arrays, along the slab axis."""
        arrays = {name: np.concatenate([batch[name] for batch in batches]) for name in batches[0]}
        return cls(**arrays, device=device, cautions=cautions)

    def get_scan_inputs(self, positions_mm: np.ndarray) -> dict[str, np.ndarray]:
        """Return the arguments of the prediction stage, for the slabs of one scan at `positions_mm`."""
        return {
            "features": self.features,
            "logits": self.logits,
            "attention_logits": self.attention_logits,
            "positions_mm": np.asarray(positions_mm, np.float32),
        }


@dataclass(frozen=True, eq=False)
class Prediction(_BackendOutput):
    """The probabilities of one scan. A model without a GP gives one sample. `cautions` includes the encoder's."""

    slice_probabilities: np.ndarray  # (slabs,)
    slice_samples: np.ndarray  # (samples, slabs) posterior samples of `slice_probabilities`
    attention: np.ndarray  # (slabs,) sums to 1
    scan_probabilities: np.ndarray  # (1,)
    scan_samples: np.ndarray  # (samples,) posterior samples of `scan_probability`

    @property
    def scan_probability(self) -> float:
        return self.scan_probabilities.item()
