"""`dgpmil train` as a child process. napari_dgpmil.training_protocol describes its events."""

import json
import os
import sys
from collections.abc import Sequence
from contextlib import suppress

import psutil
from qtpy.QtCore import QObject, QProcess, QProcessEnvironment, Signal

from napari_dgpmil.training_protocol import PARENT_PID_VARIABLE

EXIT_TIMEOUT_MS = 1000


class TrainingProcess(QObject):
    """Runs `dgpmil train` with `arguments`. The child watches this process, so it cannot outlive napari."""

    event_received = Signal(object)  # a dict
    finished = Signal(str)  # the error message; empty on success

    def __init__(self, arguments: Sequence[str], parent: QObject) -> None:
        super().__init__(parent)
        environment = QProcessEnvironment.systemEnvironment()
        environment.insert(PARENT_PID_VARIABLE, str(os.getpid()))
        environment.insert("PYTHONIOENCODING", "utf-8")
        self.process = QProcess(self)
        self.process.setProcessEnvironment(environment)
        self.process.setStandardInputFile(QProcess.nullDevice())
        self.process.readyReadStandardOutput.connect(self._read_events)
        self.process.finished.connect(self._report_exit)
        self.process.start(sys.executable, ["-P", "-m", "napari_dgpmil", "train", *arguments])

    def cancel(self) -> None:
        """Kill the child and its descendants, and emit no more signals. Its last checkpoint remains."""
        self.blockSignals(True)
        descendants = []
        if process_id := self.process.processId():
            with suppress(psutil.NoSuchProcess):
                descendants = psutil.Process(process_id).children(recursive=True)
        self.process.kill()
        for descendant in descendants:
            with suppress(psutil.NoSuchProcess):
                descendant.kill()
        self.process.waitForFinished(EXIT_TIMEOUT_MS)

    def _read_events(self) -> None:
        while self.process.canReadLine():
            if (line := bytes(self.process.readLine().data())).startswith(b'{"'):
                self.event_received.emit(json.loads(line))

    def _report_exit(self, exit_code: int, exit_status: QProcess.ExitStatus) -> None:
        self._read_events()
        if exit_status == QProcess.ExitStatus.CrashExit:
            self.finished.emit("Training was killed, perhaps for lack of memory.")
        elif exit_code == 0:
            self.finished.emit("")
        else:
            output = "\n" + bytes(self.process.readAllStandardError().data()).decode(errors="replace").strip()
            # The command's own message, or else the last line of a traceback.
            message = output.rpartition("\nError: " if "\nError: " in output else "\n")[2]
            self.finished.emit(message or f"Training failed with exit code {exit_code}.")
