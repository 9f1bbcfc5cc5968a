"""Set up a fresh clone with nothing but Python, then open napari or run the tests.

python bootstrap.py view [PATH]
python bootstrap.py test [PYTEST ARGUMENTS]
python bootstrap.py install
"""

import os
import platform
import shutil
import subprocess
import sys
import tomllib
from pathlib import Path

ROOT = Path(__file__).resolve().parent
PYTHON = ROOT / ".venv" / ("Scripts/python.exe" if os.name == "nt" else "bin/python")
PIP_INSTALL = [str(PYTHON), "-m", "pip", "install"]
QT_PACKAGES = [
    "libegl1", "libgl1", "libgl1-mesa-dri", "libglx-mesa0", "libdbus-1-3", "libfontconfig1", "libglib2.0-0",
    "libxkbcommon-x11-0", "libxcb-cursor0", "libxcb-icccm4", "libxcb-image0", "libxcb-keysyms1", "libxcb-randr0",
    "libxcb-render-util0", "libxcb-shape0", "libxcb-xinerama0", "fonts-dejavu-core",
]  # fmt: skip
TEST_PACKAGES = ["git", "xvfb", "xauth", "dcmtk", "dcm2niix", "dicom3tools", "orthanc"]
TORCH_INDEX_URL = "https://download.pytorch.org/whl"
MIN_CUDA_13_DRIVER_VERSION, MIN_CUDA_13_COMPUTE_CAPABILITY = 580, 7.5


def install_system_packages(packages: list[str]) -> None:
    """Install missing `packages` on Debian and Ubuntu. Windows, macOS and most Linux desktops have what Qt needs."""
    if not shutil.which("apt-get"):
        return
    plan = subprocess.run(["apt-get", "install", "--simulate", "--no-upgrade", *packages], capture_output=True)
    if plan.returncode or b"\nInst " in plan.stdout:
        apt = ["sudo"] * (os.geteuid() != 0) + ["env", "DEBIAN_FRONTEND=noninteractive", "apt-get", "-qq"]
        subprocess.run([*apt, "update"], check=True)
        subprocess.run([*apt, "install", "--yes", "--no-upgrade", *packages], check=True)


def find_python() -> str:
    """Return the interpreter that `.python-version` names. ONNX Runtime and GDCM have no build for a newer one."""
    version = (ROOT / ".python-version").read_text().strip()
    executable = sys.executable if sys.version.startswith(f"{version}.") else shutil.which(f"python{version}")
    return executable or sys.exit(f"This needs Python {version}. Install it, and run bootstrap.py with it.")


def query_nvidia_gpus() -> list[str]:
    """Return one "driver version, compute capability" line for each NVIDIA GPU."""
    if not shutil.which("nvidia-smi"):
        return []
    command = ["nvidia-smi", "--query-gpu=driver_version,compute_cap", "--format=csv,noheader"]
    query = subprocess.run(command, capture_output=True, text=True)
    return [] if query.returncode else query.stdout.splitlines()


def select_torch_build(system: str, gpus: list[str]) -> str | None:
    """Return the build's name on PyTorch's index, or None where PyPI's is right (CUDA 13 on Linux, else no CUDA)."""
    if not gpus:
        return "cpu" if system == "Linux" else None
    for driver_version, compute_capability in (gpu.split(",") for gpu in gpus):
        is_driver_old = int(driver_version.partition(".")[0]) < MIN_CUDA_13_DRIVER_VERSION
        if is_driver_old or float(compute_capability) < MIN_CUDA_13_COMPUTE_CAPABILITY:
            return "cu126"
    return "cu132" if system == "Windows" else None


def install_python_packages(extras: list[str]) -> None:
    """Install the project in editable mode, with the optional dependencies of `extras`."""
    project = tomllib.loads((ROOT / "pyproject.toml").read_text(encoding="utf-8"))["project"]
    requirements = project["dependencies"] + [
        name for extra in extras for name in project["optional-dependencies"][extra]
    ]
    if build := select_torch_build(platform.system(), query_nvidia_gpus()):
        torch_requirement = next(name for name in requirements if name.startswith("torch"))
        index_options = ["--index-url", f"{TORCH_INDEX_URL}/{build}", "--retries", "1"]
        # timm needs torchvision, which must come from the same build.
        if subprocess.run([*PIP_INSTALL, *index_options, torch_requirement, "torchvision"]).returncode:
            print(f"The {build} build of PyTorch is unavailable, so the default build is installed.", file=sys.stderr)
    # highdicom requires pyjpegls, which has no wheel for this Python and is needed only to write JPEG-LS.
    # Its other requirements come with ours, so skipping them removes the need for a C++ compiler.
    other_requirements = [name for name in requirements if not name.startswith(("highdicom", project["name"]))]
    subprocess.run([*PIP_INSTALL, "--no-warn-conflicts", *other_requirements], check=True)
    subprocess.run([*PIP_INSTALL, "--no-deps", "highdicom", "--editable", ROOT], check=True)


def main(action: str = "", *arguments: str) -> int:
    if action not in ("view", "test", "install"):
        sys.exit(__doc__)
    install_system_packages(QT_PACKAGES + TEST_PACKAGES * (action != "view"))
    if not PYTHON.exists():
        subprocess.run([find_python(), "-m", "venv", ROOT / ".venv"], check=True, cwd=ROOT)
    install_python_packages(["qt"] if action == "view" else ["qt", "test", "dev"])
    if action == "view":
        return subprocess.call([PYTHON, "-P", "-m", "napari_dgpmil", "view", *arguments])
    if action == "test":
        screen = ["xvfb-run", "-a", "-s", "-screen 0 1366x768x24"] if shutil.which("xvfb-run") else []
        return subprocess.call([*screen, str(PYTHON), "-m", "pytest", *arguments], cwd=ROOT)
    return 0


if __name__ == "__main__":
    sys.exit(main(*sys.argv[1:]))
