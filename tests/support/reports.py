"""Read report directories, and run Python in a child process."""

import subprocess
import sys

import pandas as pd

DETECT_COMMAND = (sys.executable, "-m", "napari_dgpmil", "detect")


def read_table(path):
    """Return every cell as text, with "" for an empty one."""
    return pd.read_csv(path, dtype=str, keep_default_na=False)


def read_visible_files(directory):
    return {path.name: path.read_bytes() for path in directory.iterdir() if not path.name.startswith(".")}


def run_python(*arguments, **options):
    """Return the stdout of a Python child process, which must succeed."""
    process = subprocess.run([sys.executable, *map(str, arguments)], capture_output=True, text=True, **options)
    assert process.returncode == 0, process.stdout + process.stderr
    return process.stdout
