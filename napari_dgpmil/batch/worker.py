"""The work on one scan, which runs in a thread, in a child process or on a cluster."""

import threading
from contextlib import nullcontext

from napari_dgpmil.detection import detect
from napari_dgpmil.progress import ProgressCallback
from napari_dgpmil.reviews import ReviewError, ReviewStore, apply_review

from .items import BatchItem
from .options import BatchOptions
from .result_store import get_store_path, load_stored_result, write_stored_result
from .scan_output import ScanOutput, add_export_files, build_record

MAX_CONCURRENT_SLICE_COUNT = 400  # A process holds only one scan with more slices than this at a time.
_large_scan_lock = threading.Lock()
_export_lock = threading.Lock()  # matplotlib and warning filters are not thread-safe


def process_item(
    item: BatchItem, options: BatchOptions, progress_callback: ProgressCallback | None = None
) -> ScanOutput:
    """Load, assess and export `item` as `options` require. `progress_callback` may raise to cancel."""
    with _large_scan_lock if item.reference.slice_count > MAX_CONCURRENT_SLICE_COUNT else nullcontext():
        scan = item.reference.load(progress_callback)
        result = load_stored_result(item.reference, scan, options) if options.use_result_store else None
        if result is None:
            model, threshold = options.get_model(), options.threshold
            result = detect(scan, model, options.device, threshold=threshold, progress_callback=progress_callback)
            if options.use_result_store and item.reference.fingerprint == item.fingerprint:
                write_stored_result(get_store_path(item.reference, options), scan, result)

        content_id = scan.content_id if options.include_reviews else None  # The hash reads every voxel.
        review, errors = None, []
        if content_id:
            try:
                review = ReviewStore().get_review(content_id, scan.legacy_key)
                result = apply_review(scan, result, review)
            except ReviewError as error:
                review, errors = None, [str(error)]
        record = build_record(item.source, scan, result, review, options.include_identifiers, errors)
        output = ScanOutput(record, content_id)
        if options.include_files:
            with _export_lock:
                add_export_files(output, scan, result, review)
        return output
