"""The worklist's results, with their masks and activation maps: one file each in the user data directory."""

import hashlib
import json
from contextlib import suppress
from dataclasses import replace
from pathlib import Path
from typing import NamedTuple

import numpy as np

from napari_dgpmil.detection import ActivationMaps, Result, SparseMask, Status
from napari_dgpmil.files import get_user_directory, open_atomically
from napari_dgpmil.reports.schema import parse_result, serialize_result
from napari_dgpmil.scans import LegacyKey, Scan, ScanReference

from .options import BatchOptions, get_version

STORE_VERSION = 2


class StoredResult(NamedTuple):
    content_id: str  # Scan.content_id
    legacy_key: LegacyKey | None  # Scan.legacy_key
    result: Result


def get_store_path(reference: ScanReference, options: BatchOptions) -> Path:
    """Return a path that changes with the scan's files, the model, the threshold and the package version."""
    key_parts = (STORE_VERSION, get_version(), reference.fingerprint, options.model.checksum, options.threshold)
    return get_user_directory() / "worklist" / f"{hashlib.sha256(repr(key_parts).encode()).hexdigest()[:32]}.npz"


def load_stored_result(reference: ScanReference, scan: Scan | None, options: BatchOptions) -> Result | None:
    """Return the unedited result, with its mask, that `options` gave for the current files of `reference`.

    If `scan` is given, the result must also have been computed from its voxels.
    """
    stored = read_stored_result(get_store_path(reference, options))
    return stored.result if stored and (scan is None or stored.content_id == scan.content_id) else None


def read_stored_result(path: Path) -> StoredResult | None:
    """Return the result in `path`, or None if the file is missing or corrupt."""
    try:
        with path.open("rb") as file, np.load(file) as arrays:
            metadata = json.loads(arrays["metadata"].tobytes())
            result = replace(
                parse_result(metadata["result"]),
                sparse_mask=metadata["mask"] and SparseMask.from_json(metadata["mask"]),
                activation_maps=ActivationMaps(arrays["activations"], arrays["boxes"], arrays["slab_indices"]),
            )
            legacy_key = LegacyKey(key[0], tuple(key[1])) if (key := metadata["legacy_key"]) else None
            return StoredResult(metadata["content_id"], legacy_key, result)
    except Exception:  # A corrupt archive raises many types, and the caller recomputes the result for each of them.
        return None


def write_stored_result(path: Path, scan: Scan, result: Result) -> None:
    """Store `result` in `path`. A scan that was not assessed is not stored, so that the next run retries it."""
    if result.status is Status.NOT_ASSESSED or (maps := result.activation_maps) is None:
        return
    metadata = {
        "content_id": scan.content_id,
        "legacy_key": scan.legacy_key,
        "result": serialize_result("", result),
        "mask": result.sparse_mask and result.sparse_mask.to_json(),
    }
    with suppress(OSError), open_atomically(path, overwrite=True) as file:  # A failed write only costs a recomputation.
        np.savez_compressed(
            file,
            metadata=np.frombuffer(json.dumps(metadata).encode(), np.uint8),
            activations=maps.values,
            boxes=maps.boxes,
            slab_indices=maps.slab_indices,
        )
