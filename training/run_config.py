"""The directories, hardware and seed of a training run."""

import hashlib
import os
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Self


@dataclass(frozen=True)
class RunConfig:
    """The options of `dgpmil train` and `dgpmil reproduce` that belong to no recipe."""

    work_directory: Path  # holds the cache of preprocessed scans and the checkpoints
    device: str = "cpu"
    process_count: int = 1  # per machine; one for each GPU
    machine_count: int = 1
    seed: int = 0
    key: str = ""  # identifies the data and the settings; see `extend_key`

    @property
    def cache_directory(self) -> Path:
        return self.work_directory / "cache"

    @property
    def checkpoint_directory(self) -> Path:
        return self.work_directory / "checkpoints" / self.key

    def extend_key(self, *key_parts: object) -> Self:
        """Return a copy whose key also depends on the repr of `key_parts`, so that it has its own checkpoints."""
        return replace(self, key=hashlib.sha256(repr((self.key, self.seed, key_parts)).encode()).hexdigest()[:16])


def is_main_process() -> bool:
    """Return whether this process writes the results. Under DDP, every process runs the whole command."""
    return all(os.environ.get(name, "0") == "0" for name in ("RANK", "LOCAL_RANK", "NODE_RANK"))
