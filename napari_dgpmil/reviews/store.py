"""The review directory: one JSON file for each scan, named by a hash of the scan's voxels."""

import hmac
import secrets
from collections.abc import Callable
from pathlib import Path
from typing import NamedTuple

from napari_dgpmil.files import get_user_directory, write_atomically, write_new_file
from napari_dgpmil.scans import LegacyKey

from .review import Review, ReviewError

REVIEW_SUFFIX = ".review.json"
SALT_FILE_NAME = "patient.salt"
LOCK_TIMEOUT_SECONDS = 5


class ReviewListing(NamedTuple):
    reviews: list[Review]
    error_messages: list[str]  # one for each file that cannot be read


class ReviewStore:
    """Reads and writes the reviews in `directory`, by default the user's. Reading changes no file."""

    def __init__(self, directory: Path | None = None) -> None:
        self.directory = directory or get_user_directory() / "reviews"

    def get_review(self, scan_id: str, legacy_key: LegacyKey | None = None) -> Review:
        """Return the review of `scan_id`, else that of the scan's `legacy_key`, migrated, else an empty one.

        Raises ReviewError if the file cannot be read.
        """
        return self._read_review(scan_id, legacy_key, verify_masks=True)

    def list_reviews(self) -> ReviewListing:
        """Return every readable review that no other supersedes, and the reason for each unreadable file."""
        listing = ReviewListing([], [])
        for path in sorted(self.directory.glob(f"[!.]*{REVIEW_SUFFIX}")):
            try:
                listing.reviews.append(self.get_review(path.name.removesuffix(REVIEW_SUFFIX)))
            except ReviewError as error:
                listing.error_messages.append(str(error))
        superseded_ids = {review.legacy_scan_id for review in listing.reviews}
        return listing._replace(reviews=[review for review in listing.reviews if review.scan_id not in superseded_ids])

    def update_review(
        self, scan_id: str, change: Callable[[Review], Review], legacy_key: LegacyKey | None = None
    ) -> tuple[Review, Review]:
        """Apply `change` to the stored review of `scan_id` and save it. Returns the review before and after.

        A lock makes this safe between processes, and a kill leaves the earlier file intact. `legacy_key` is as in
        `get_review`; its file is never written.
        """
        from filelock import FileLock

        from .schema import serialize_review

        self.directory.mkdir(parents=True, exist_ok=True)
        with FileLock(self.directory / ".lock", timeout=LOCK_TIMEOUT_SECONDS):
            if not (salt_path := self.directory / SALT_FILE_NAME).exists():
                write_new_file(salt_path, secrets.token_hex().encode())
            before = self._read_review(scan_id, legacy_key, verify_masks=False)
            after = change(before)
            if after != before:
                write_atomically(self._get_path(scan_id), serialize_review(after))
        return before, after

    def salt_patient_key(self, patient_key: str) -> str:
        """Return `Review.patient` for a `ScanReference.patient_key`. An empty key stays empty.

        The first save creates the salt. Until then the directory holds only version 1 files, and the salt is empty.
        """
        salt_path = self.directory / SALT_FILE_NAME
        salt = salt_path.read_bytes().strip() if salt_path.exists() else b""
        return patient_key and hmac.digest(salt, patient_key.encode(), "sha256").hex()[:32]

    def _get_path(self, scan_id: str) -> Path:
        return self.directory / f"{scan_id}{REVIEW_SUFFIX}"

    def _read_review(self, scan_id: str, legacy_key: LegacyKey | None, *, verify_masks: bool) -> Review:
        if not (path := self._get_path(scan_id)).exists():
            if legacy_key and self._get_path(legacy_key.content_id).exists():
                return self.get_review(legacy_key.content_id).migrate_to(scan_id, legacy_key)
            return Review(scan_id)
        # Imported here because pydantic is slow to import, and most scans have no review.
        from pydantic import ValidationError

        from .schema import NewerVersionError, parse_review

        try:
            review = parse_review(path.read_bytes(), self.salt_patient_key)
            if review.scan_id != scan_id:
                raise ValueError(f"its scan_id is {review.scan_id!r}, which is not its file name")
            if verify_masks and review.segmentation:
                for mask in (review.segmentation.mask, *review.segmentation.rejected.values()):
                    for plane in mask.planes.values():
                        plane.decode()
        except NewerVersionError:
            raise ReviewError(f"The review {path} was saved by a newer napari-dgpmil. Upgrade to open it.") from None
        except (OSError, ValueError, RecursionError) as error:
            first = error.errors()[0] if isinstance(error, ValidationError) else None
            cause = f"{'.'.join(map(str, first['loc'])) or 'content'}: {first['msg']}" if first else error
            raise ReviewError(f"The review {path} cannot be read ({cause}). Repair or move the file.") from error
        return review
