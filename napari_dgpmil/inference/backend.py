"""The interface of every inference backend."""

from typing import TYPE_CHECKING, Protocol

import numpy as np

from napari_dgpmil.models.outputs import EncoderOutput, Prediction
from napari_dgpmil.progress import ProgressCallback

if TYPE_CHECKING:
    from .image_ops import Image


class Backend(Protocol):
    """Runs one model. It keeps no state of a scan, so threads may share it."""

    @property
    def device(self) -> str:
        """The device that it tries first. Each output names the device that computed it."""

    def upload(self, array: np.ndarray) -> Image:
        """Return `array` on the device that preprocesses for this backend. The result may share its memory."""

    def encode(
        self, pixels: Image, progress_callback: ProgressCallback | None = None, *, with_masks: bool = True
    ) -> EncoderOutput:
        """Run the encoder, and the mask decoder on the slabs whose logit reaches MASK_GATE_LOGIT.

        Args:
            pixels: (slabs, windows, image_size, image_size) uint8, with at least one slab, in host memory or
                computed from the results of `upload`.
            progress_callback: Receives the number of encoded slabs and the total.
            with_masks: False skips the decoder. Such an output is not for `predict`, which may use the masks.
        """

    def predict(self, encoder_output: EncoderOutput, positions_mm: np.ndarray) -> Prediction:
        """Compute the probabilities of one scan from `encoder_output`, whose slabs lie at (slabs,) `positions_mm`."""
