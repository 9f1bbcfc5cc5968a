"""`detect_many` and the batch engine, on each kind of executor."""

import os
import threading
from concurrent.futures import CancelledError, ProcessPoolExecutor, ThreadPoolExecutor
from concurrent.futures.process import BrokenProcessPool
from dataclasses import replace
from functools import partial
from multiprocessing import get_context

import pandas as pd
import pytest

from napari_dgpmil import detect_many, load_model
from napari_dgpmil.batch import BatchOptions, engine, list_scans, worker
from napari_dgpmil.batch.process_pool import IsolatedProcessPool
from napari_dgpmil.models import ModelError
from napari_dgpmil.scans import ScanReference
from support.reports import read_table


@pytest.fixture(scope="module")
def paths(cohort_directory):
    return [cohort_directory / name for name in ("positive-0", "absent", "negative-0", "positive-1")]


@pytest.fixture(scope="module")
def expected_table(paths):
    return detect_many(paths)


def test_the_dataframe_equals_scans_csv(paths, expected_table, tmp_path, dgpmil):
    dgpmil("detect", *paths, "--report", tmp_path, "--tables-only", status=1)
    table = read_table(tmp_path / "scans.csv")
    assert list(table.columns) == [*expected_table.columns, "id", "files", "skipped"]
    assert expected_table.status.tolist() == ["ich_suspected", "not_assessed", "no_ich_found", "ich_suspected"]
    for column in ("probability", "volume_ml"):
        pd.testing.assert_series_equal(pd.to_numeric(table[column]), expected_table[column])


def test_one_path_no_path_and_a_repeated_path_are_accepted(paths, expected_table):
    assert detect_many(paths[0], identifiers=True).patient_id.tolist() == ["ID-positive-0"]
    assert len(detect_many([paths[1], paths[1]])) == 2
    assert detect_many([]).shape == (0, expected_table.shape[1])


def test_a_wrong_type_says_what_to_pass(paths, model, positive_scan):
    with pytest.raises(TypeError, match="model="):
        detect_many(paths, model)
    with pytest.raises(TypeError, match="load_model"):
        detect_many(paths, model="mine.safetensors")
    with pytest.raises(TypeError, match="PathLike"):
        detect_many([positive_scan])


def test_workers_receive_a_reference_to_the_model_and_verify_it(model, tmp_path):
    replace(model, spec=replace(model.spec, name="copy")).save(path := tmp_path / "copy.safetensors")
    options = BatchOptions(load_model(path)).detach_model()
    assert options.model.path == path and options.get_model().spec.name == "copy"
    with pytest.raises(ModelError, match="differs"):
        replace(options, model=options.model._replace(checksum="other")).get_model()


def test_loading_overlaps_inference_and_does_not_run_ahead(paths, model, monkeypatch):
    """The first scan's inference waits for a second load, and the engine submits only a bounded number of scans."""
    load_count, second_load = 0, threading.Event()
    original_load, original_detect = ScanReference.load, worker.detect

    def count_load(reference, progress_callback):
        nonlocal load_count
        load_count += 1
        if load_count == 2:
            second_load.set()
        return original_load(reference, progress_callback)

    def detect_after_second_load(*arguments, **options):
        assert second_load.wait(timeout=60)
        return original_detect(*arguments, **options)

    monkeypatch.setattr(ScanReference, "load", count_load)
    monkeypatch.setattr(worker, "detect", detect_after_second_load)
    outputs = engine.run_batch(list_scans([paths[0]] * 50), BatchOptions(model))
    assert next(outputs).record["status"] == "ich_suspected"
    outputs.close()
    assert load_count <= engine.MAX_PENDING_THREAD_ITEM_COUNT


def test_the_progress_callback_cancels_a_running_scan(paths, monkeypatch):
    def run_until_cancelled(*_, progress_callback, **__):
        while not threading.Event().wait(0.01):
            progress_callback(0, 1)

    def cancel(*_):
        raise CancelledError

    monkeypatch.setattr(worker, "detect", run_until_cancelled)
    with pytest.raises(CancelledError):
        detect_many(paths, progress_callback=cancel)
    assert not [thread for thread in threading.enumerate() if thread.name.startswith("dgpmil-batch")]


def test_a_thread_pool_gives_the_same_table_and_stays_open(paths, expected_table):
    with ThreadPoolExecutor(3) as executor:
        pd.testing.assert_frame_equal(detect_many(paths, executor), expected_table)
        assert executor.submit(abs, -1).result() == 1


def test_a_broken_process_pool_gives_a_row_for_every_scan(paths):
    with ProcessPoolExecutor(1, get_context("spawn"), os._exit, (1,)) as executor:
        table = detect_many(paths, executor)
    assert table.reason.str.contains("BrokenProcessPool").tolist() == [True] * len(paths)


def test_a_dying_job_fails_only_its_own_task():
    with IsolatedProcessPool(2) as pool:
        futures = [pool.submit(abs, -1), pool.submit(os._exit, 1), pool.submit(abs, -2), pool.submit(abs, -3)]
        assert isinstance(futures.pop(1).exception(), BrokenProcessPool)
        assert [future.result() for future in futures] == [1, 2, 3]


def test_a_dask_cluster_gives_the_same_table_although_a_worker_dies(paths, expected_table, tmp_path, monkeypatch):
    distributed = pytest.importorskip("distributed")
    marker_path = tmp_path / "a-worker-died"

    def exit_once(process_item, item, options):
        if item.source.endswith("negative-0") and not marker_path.exists():
            marker_path.touch()
            os._exit(1)
        return process_item(item, options)

    monkeypatch.setattr(engine, "process_item", partial(exit_once, worker.process_item))
    cluster = distributed.LocalCluster(
        n_workers=2, threads_per_worker=1, host="127.0.0.1", dashboard_address="127.0.0.1:0", local_directory=tmp_path
    )
    with cluster, distributed.Client(cluster) as client:
        table = detect_many(paths, client.get_executor())
    assert marker_path.exists()
    pd.testing.assert_frame_equal(table, expected_table)
