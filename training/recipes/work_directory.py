"""The work directory of `dgpmil train`."""

import shutil
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from napari_dgpmil.errors import UserError
from napari_dgpmil.files import OutputExistsError

from ..run_config import RunConfig, is_main_process

MARKER_NAME = ".dgpmil-work"  # identifies a directory that an interrupted run created


@contextmanager
def use_work_directory(directory: Path | None, output_path: Path) -> Iterator[Path]:
    """Yield `directory`, which is kept, or if it is None a temporary one beside the model file `output_path`.

    The cache holds copies of patients' images, so the temporary directory stays only while there is work to resume.
    """
    if directory:
        yield directory
        return
    run = RunConfig(directory := output_path.parent / f"{output_path.name}.work")
    if directory.exists(follow_symlinks=False) and not (directory / MARKER_NAME).exists():
        raise OutputExistsError(f"{directory} exists, and training did not create it. Change --out, or pass --work.")
    is_resumed = directory.exists()
    directory.mkdir(parents=True, exist_ok=True)
    (directory / MARKER_NAME).touch()
    try:
        yield directory
    except UserError:
        if not is_resumed and not run.checkpoint_directory.exists():
            _delete_work_files(run)
        raise
    _delete_work_files(run)


def _delete_work_files(run: RunConfig) -> None:
    """Delete what training wrote, and the directory itself unless it holds anything else."""
    if not is_main_process():
        return
    for directory in (run.cache_directory, run.checkpoint_directory):
        shutil.rmtree(directory, ignore_errors=True)
    if all(path.name == MARKER_NAME for path in run.work_directory.iterdir()):
        shutil.rmtree(run.work_directory)
