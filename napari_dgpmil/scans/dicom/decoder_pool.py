"""Decode DICOM frames, running the native decoders in worker processes where a crash or a hang is harmless.

The workers are scripts behind pipes. Unlike `multiprocessing`, that neither forks a threaded viewer nor
re-imports the user's script. They also decode in parallel, which these decoders do not in threads.
"""

import os
import pickle
import subprocess
import sys
import threading
from collections.abc import Callable
from contextlib import suppress
from functools import cache
from pathlib import Path
from typing import Self

import numpy as np
from pydicom import uid
from pydicom.pixels import get_decoder
from pydicom.pixels.decoders.base import Decoder, DecodeRunner

from .. import limits
from ..scan import ScanError
from .pixel_data import PixelData

JPEG_SYNTAXES = (uid.JPEGBaseline8Bit, uid.JPEGExtended12Bit, uid.JPEGLossless, uid.JPEGLosslessSV1)
JPEG_2000_SYNTAXES = (uid.JPEG2000Lossless, uid.JPEG2000, uid.HTJ2KLossless, uid.HTJ2KLosslessRPCL, uid.HTJ2K)
CODECS = {  # transfer syntax -> key of decoder_worker.DECODERS
    **dict.fromkeys(JPEG_SYNTAXES, "jpeg"),
    **dict.fromkeys(uid.JPEGLSTransferSyntaxes, "jpeg_ls"),
    **dict.fromkeys(JPEG_2000_SYNTAXES, "jpeg_2000"),
}
WORKER_COMMAND = (sys.executable, "-P", str(Path(__file__).with_name("decoder_worker.py")))
MAX_WORKER_COUNT = 8
MIN_FRAMES_PER_WORKER = 8  # Starting a worker costs about as much as decoding this many frames.


def get_worker_count(frame_count: int) -> int:
    """Return how many workers should decode `frame_count` frames."""
    return max(1, min(os.process_cpu_count() or 1, MAX_WORKER_COUNT, frame_count // MIN_FRAMES_PER_WORKER))


class DecoderPool:
    """Starts one worker process for each thread that needs one, and kills them all on exit."""

    def __init__(self) -> None:
        self._workers: dict[int, subprocess.Popen[bytes]] = {}
        self._lock = threading.Lock()
        self._is_closed = False

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        with self._lock:
            self._is_closed = True
        for worker in self._workers.values():
            worker.kill()
            with suppress(OSError), worker:  # closes the pipes and waits
                pass

    def decode_frame(self, pixel_data: PixelData, frame_index: int) -> np.ndarray:
        """Return the (rows, columns) stored values of frame `frame_index`. pydicom corrects their sign."""
        pixel_format, (row_count, column_count) = pixel_data.pixel_format, pixel_data.shape
        syntax = uid.UID(pixel_format.transfer_syntax)
        if syntax in CODECS:
            decoder, plugin_name = _build_worker_decoder(syntax), "worker"
        elif syntax in (uid.RLELossless, *uid.UncompressedTransferSyntaxes):
            decoder, plugin_name = get_decoder(syntax), "pydicom"
        else:
            raise ScanError(f"its transfer syntax, {syntax.name}, is not supported")
        as_array: Callable[..., tuple[np.ndarray, object]] = decoder.as_array  # pydicom mistypes its options.
        return as_array(
            pixel_data.content,
            index=frame_index,
            raw=True,
            decoding_plugin=plugin_name,
            decoder_pool=self,
            rows=row_count,
            columns=column_count,
            number_of_frames=pixel_format.frame_count,
            samples_per_pixel=1,
            photometric_interpretation="MONOCHROME2",
            bits_allocated=pixel_format.bits_allocated,
            bits_stored=pixel_format.bits_stored,
            pixel_representation=int(pixel_format.is_signed),
            pixel_keyword=pixel_format.keyword,
            pixel_vr=pixel_data.vr or "OW",
        )[0]

    def send_request(self, request: tuple[object, ...]) -> bytes:
        """Send `request` to this thread's worker and return the decoded bytes. Raises ValueError on any failure."""
        worker = self._get_worker()
        assert worker.stdin and worker.stdout
        try:
            pickle.dump(request, worker.stdin)
            worker.stdin.flush()
            size = int.from_bytes(worker.stdout.read(8), signed=True)
            response = worker.stdout.read(abs(size))
        except OSError:
            size, response = 0, b""
        if size == 0 or len(response) < abs(size):
            raise ValueError(f"the decoder crashed or exceeded the timeout of {limits.DECODE_TIMEOUT_SECONDS:g} s")
        if size < 0:
            raise ValueError(response.decode())
        return response

    def _get_worker(self) -> subprocess.Popen[bytes]:
        with self._lock:
            if self._is_closed:
                raise ValueError("the decoder pool is closed")
            if threading.get_ident() not in self._workers:
                self._workers[threading.get_ident()] = subprocess.Popen(
                    (*WORKER_COMMAND, str(limits.DECODE_TIMEOUT_SECONDS)),
                    stdin=subprocess.PIPE,
                    stdout=subprocess.PIPE,
                    stderr=subprocess.DEVNULL,
                    env=os.environ | {"OPENBLAS_NUM_THREADS": "1"},
                    creationflags=getattr(subprocess, "CREATE_NO_WINDOW", 0),
                )
            return self._workers[threading.get_ident()]


@cache
def _build_worker_decoder(syntax: uid.UID) -> Decoder:
    """Return a private pydicom decoder whose only plugin is this module; pydicom's own decoders are unchanged."""
    decoder = Decoder(syntax)
    decoder.add_plugin("worker", (__name__, "decode_in_worker"))
    return decoder


def is_available(syntax: uid.UID) -> bool:
    """Return whether this plugin decodes `syntax`. pydicom requires this function of a plugin module."""
    return syntax in CODECS


def decode_in_worker(codestream: bytes, runner: DecodeRunner) -> bytes:
    """The pydicom plugin: return the pixels of `codestream`, one frame with the layout that `runner` describes."""
    bits_stored = runner.get_option("jls_precision", runner.bits_stored)
    bits_allocated = 8 if bits_stored <= 8 and runner.transfer_syntax in uid.JPEGLSTransferSyntaxes else None
    layout = (
        runner.rows,
        runner.columns,
        bits_allocated or runner.bits_allocated,
        bits_stored,
        runner.pixel_representation,
    )
    request = (CODECS[runner.transfer_syntax], codestream, str(runner.transfer_syntax), *layout)
    pixels = runner.get_option("decoder_pool").send_request(request)
    runner.set_option("bits_allocated", 8 * len(pixels) // (runner.rows * runner.columns))
    return pixels
