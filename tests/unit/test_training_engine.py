"""The trainer: resume, early stopping, checkpoints, workers and progress."""

import json
import os
import subprocess
import sys
from pathlib import Path

import psutil
import pytest
import torch
from torch.optim.lr_scheduler import StepLR
from torch.utils.data import Dataset

from napari_dgpmil.training_protocol import PARENT_PID_VARIABLE
from napari_dgpmil_training.engine.gp_fit import DGPMILModule
from napari_dgpmil_training.engine.module import VALIDATION_METRIC, Schedule, TrainingModule
from napari_dgpmil_training.engine.trainer import fit
from napari_dgpmil_training.monitor import ProgressReporter
from napari_dgpmil_training.recipes.configs import GPConfig
from napari_dgpmil_training.recipes.paper_gp import train_paper_gp
from napari_dgpmil_training.run_config import RunConfig, is_main_process
from support.training import create_feature_bags


class IndexBatches(Dataset):
    def __getitem__(self, index):
        return torch.tensor([*index, os.getpid()])


class RecordingModule(TrainingModule):
    """Depends on the batch, the random generator, the optimizer's state and the scheduler's."""

    def __init__(self, validation_scores=(1, 2, 3, 4), failing_epoch=None, worker_count=0):
        super().__init__("test", IndexBatches(), Schedule(len(validation_scores), 3, early_stopping_epoch_count=2), 0)
        self.weight = torch.nn.Parameter(torch.zeros(()))
        self.validation_scores, self.failing_epoch, self.worker_count = validation_scores, failing_epoch, worker_count
        self.received_batches, self.epoch_weights = [], []

    def create_optimizer(self, step_count):
        adam = torch.optim.Adam(self.parameters(), 0.1)
        return adam, StepLR(adam, 1, 0.9)

    def get_worker_count(self):
        return self.worker_count

    def create_loader(self, batches, indices):
        loader = super().create_loader(batches, indices)
        if self.worker_count:
            loader.multiprocessing_context = "fork"  # A new interpreter could not import this module.
        return loader

    def training_step(self, batch):
        if (self.current_epoch, int(batch[1])) == (self.failing_epoch, 1):
            raise MemoryError
        self.received_batches.append(batch.tolist())
        return (self.weight - batch[0] - batch[1] - torch.randn(())) ** 2

    def on_train_epoch_end(self):
        self.epoch_weights.append(self.weight.item())
        self.log(VALIDATION_METRIC, float(self.validation_scores[self.current_epoch]))


def test_a_resumed_run_equals_an_uninterrupted_run(tmp_path):
    fit(expected := RecordingModule(), RunConfig(tmp_path / "uninterrupted"))
    with pytest.raises(MemoryError):
        fit(RecordingModule(failing_epoch=2), RunConfig(tmp_path))
    fit(resumed := RecordingModule(), RunConfig(tmp_path))
    assert resumed.received_batches == expected.received_batches[6:]
    assert resumed.weight.item() == expected.weight.item()


def test_a_resumed_dgpmil_equals_an_uninterrupted_dgpmil(tmp_path, monkeypatch):
    bags, config = create_feature_bags(110), GPConfig(inducing=8, gp_epochs=4)
    expected, _ = train_paper_gp(bags, config, RunConfig(tmp_path / "uninterrupted"))
    update_q, epochs = DGPMILModule.update_q, []

    def fail_on_second_call(module):
        epochs.append(module.current_epoch)
        if len(epochs) == 2:
            raise MemoryError
        update_q(module)

    monkeypatch.setattr(DGPMILModule, "update_q", fail_on_second_call)
    with pytest.raises(MemoryError):
        train_paper_gp(bags, config, RunConfig(tmp_path))
    resumed, _ = train_paper_gp(bags, config, RunConfig(tmp_path))
    assert epochs == [1, 2, 2, 3]
    torch.testing.assert_close(resumed.state_dict(), expected.state_dict(), atol=0, rtol=0)


def test_early_stopping_restores_the_best_epoch_and_stays_stopped(tmp_path):
    scores = (1, 3, 2, 2, 9, 9)
    fit(first := RecordingModule(scores), RunConfig(tmp_path))
    assert len(first.epoch_weights) == 4 and first.weight.item() == first.epoch_weights[1]
    fit(second := RecordingModule(scores), RunConfig(tmp_path))
    assert not second.received_batches and second.weight.item() == first.weight.item()


def test_a_failed_checkpoint_write_keeps_the_previous_checkpoint(tmp_path, monkeypatch):
    save, directories = torch.save, set()

    def fail_in_second_epoch(checkpoint, file):
        directories.add(Path(file.name).parent)
        if checkpoint["epoch"] == 1:
            file.write(b"partial")
            raise OSError("No space left on device")
        save(checkpoint, file)

    monkeypatch.setattr(torch, "save", fail_in_second_epoch)
    with pytest.raises(OSError, match="No space"):
        fit(RecordingModule(), run := RunConfig(tmp_path))
    assert directories == {run.checkpoint_directory.resolve()}
    assert [torch.load(path)["epoch"] for path in run.checkpoint_directory.iterdir()] == [0, 0]


@pytest.mark.skipif(sys.platform != "linux", reason="forks the worker")
@pytest.mark.filterwarnings("ignore:.*fork:DeprecationWarning")
def test_one_worker_serves_every_epoch(tmp_path):
    fit(module := RecordingModule(worker_count=1), RunConfig(tmp_path))
    epochs, steps, pids = zip(*module.received_batches, strict=True)
    assert list(zip(epochs, steps, strict=True)) == [(epoch, step) for epoch in range(4) for step in range(3)]
    assert len(set(pids)) == 1 and pids[0] != os.getpid()


def test_a_slurm_task_trains_with_its_own_process_count_and_saves(tmp_path, monkeypatch):
    for name, value in {"NTASKS": "4", "NTASKS_PER_NODE": "4", "PROCID": "3", "JOB_NAME": "train"}.items():
        monkeypatch.setenv(f"SLURM_{name}", value)
    fit(module := RecordingModule(), run := RunConfig(tmp_path))
    assert len(module.received_batches) == 12 and is_main_process()
    assert (run.checkpoint_directory / "test.ckpt").exists()


def test_the_loss_is_read_only_when_progress_is_reported(monkeypatch, capsys):
    class Loss:
        read_count = 0

        def __float__(self):
            self.read_count += 1
            return 0.5

    monkeypatch.setenv(PARENT_PID_VARIABLE, "1")
    monkeypatch.setattr("napari_dgpmil_training.monitor.time.monotonic", lambda: 1000.0)
    loss, reporter = Loss(), ProgressReporter("Stage", 100)
    for _ in range(100):
        reporter.advance(loss)
    events = [json.loads(line) for line in capsys.readouterr().out.splitlines()]
    assert loss.read_count == 2
    assert [(event["completed_count"], event["loss"]) for event in events] == [(1, 0.5), (100, 0.5)]


def test_the_trainer_ignores_stdin_and_exits_with_its_parent():
    code = (
        "from napari_dgpmil_training.monitor import *; exit_with_parent(); time.sleep(0.5); print(1); time.sleep(600)"
    )
    parent = psutil.Popen([sys.executable, "-c", "import time; time.sleep(600)"])
    environment = os.environ | {PARENT_PID_VARIABLE: str(parent.pid)}
    command = [sys.executable, "-u", "-c", code]
    with subprocess.Popen(command, env=environment, stdin=subprocess.DEVNULL, stdout=subprocess.PIPE) as trainer:
        try:
            assert trainer.stdout.readline().strip() == b"1"
            parent.kill()  # Not yet reaped, so it is a zombie on POSIX.
            assert trainer.wait(timeout=60) == 1
        finally:
            trainer.kill()
            parent.kill()
            parent.wait()
