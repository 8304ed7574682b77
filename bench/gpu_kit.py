"""Makes and opens `gpu_kit/`, which has what `gpu_check.sh` needs on an offline machine with torch and NumPy.

python bench/gpu_kit.py gather VIDEO [--python 3.12] [--machine x86_64]     beforehand, where pip works
python bench/gpu_kit.py unpack FOLDER                                       gpu_check.sh does this
"""

import argparse
import importlib.metadata
import shutil
import subprocess
import sys
import zipfile
from pathlib import Path

KIT = Path(__file__).absolute().parents[1] / "gpu_kit"
PACKAGES = """av hypothesis mcap msgpack msgspec prometheus-client psutil pytest pytest-benchmark pytest-timeout
pytest-xdist pyzmq rich simplejpeg tomli typer"""
# pip takes a wheel only if its glibc version is named exactly.
GLIBC_MINORS = range(5, 32)


def gather(video: Path, python: str, machine: str) -> None:
    if not video.is_file():
        sys.exit(f"there is no video file {video}.")
    shutil.rmtree(KIT, ignore_errors=True)
    (KIT / "video").mkdir(parents=True)
    shutil.copyfile(video, KIT / "video" / video.name)
    platforms = [f"--platform=manylinux{name}_{machine}" for name in ("2014", *(f"_2_{n}" for n in GLIBC_MINORS))]
    download = ["download", "-q", "--only-binary=:all:", f"--python-version={python}", *platforms, "-d", str(KIT)]
    if subprocess.run([sys.executable, "-m", "pip", *download, *PACKAGES.split()]).returncode:
        sys.exit("pip couldn't download the wheels.")
    size = sum(path.stat().st_size for path in KIT.rglob("*"))
    print(f"{KIT} has {size / 2**20:.0f} MiB. Take it to the GPU's machine with the rest of the checkout.")


def unpack(folder: Path) -> None:
    """Only the packages that this Python lacks, so that those beside its torch stay in use."""
    for wheel in KIT.glob("*.whl"):
        try:
            importlib.metadata.distribution(wheel.name.partition("-")[0])
        except importlib.metadata.PackageNotFoundError:
            with zipfile.ZipFile(wheel) as archive:
                archive.extractall(folder)
            print("from the kit:", wheel.name)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("action", choices=["gather", "unpack"])
    parser.add_argument("path", type=Path)
    parser.add_argument("--python", default="3.12", help="the version on the GPU's machine")
    parser.add_argument("--machine", default="x86_64", help="its processor, as uname -m prints it")
    given = parser.parse_args()
    gather(given.path, given.python, given.machine) if given.action == "gather" else unpack(given.path)
