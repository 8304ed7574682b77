"""Makes and opens `gpu_kit/`, which has what `gpu_check.sh` needs on an offline machine with torch and NumPy.

python bench/gpu_kit.py gather VIDEO [--has FILE] [--python 3.12] [--machine x86_64]     beforehand, where pip works
python bench/gpu_kit.py unpack FOLDER                                                    gpu_check.sh does this
"""

import argparse
import importlib.metadata
import re
import shutil
import subprocess
import sys
import zipfile
from pathlib import Path

KIT = Path(__file__).absolute().parents[1] / "gpu_kit"
PACKAGES = """av hypothesis mcap mcap-ros2-support msgpack msgspec prometheus-client psutil pytest pytest-benchmark
pytest-timeout pytest-xdist pyzmq rich rosbags simplejpeg tomli typer"""
# pip takes a wheel only if its glibc version is named exactly.
GLIBC_MINORS = range(5, 32)


def gather(video: Path, has: Path | None, python: str, machine: str) -> None:
    for path in filter(None, (video, has)):
        if not path.is_file():
            sys.exit(f"there is no file {path}.")
    shutil.rmtree(KIT, ignore_errors=True)
    (KIT / "video").mkdir(parents=True)
    shutil.copyfile(video, KIT / "video" / video.name)
    platforms = [f"--platform=manylinux{name}_{machine}" for name in ("2014", *(f"_2_{n}" for n in GLIBC_MINORS))]
    download = ["download", "-q", "--only-binary=:all:", f"--python-version={python}", *platforms, "-d", str(KIT)]
    if subprocess.run([sys.executable, "-m", "pip", *download, *PACKAGES.split()]).returncode:
        sys.exit("pip couldn't download the wheels.")
    there = {"numpy", *map(_normalised, re.findall(r"[\w.-]+", has.read_text() if has else ""))}
    for wheel in KIT.glob("*.whl"):
        if _package(wheel) in there:
            wheel.unlink()
    size = sum(path.stat().st_size for path in KIT.rglob("*"))
    print(f"{KIT} has {size / 2**20:.0f} MiB. Take it to the GPU's machine with the rest of the checkout.")


def unpack(folder: Path) -> None:
    """Only the packages that this Python lacks, so that those beside its torch stay in use."""
    for wheel in KIT.glob("*.whl"):
        try:
            importlib.metadata.distribution(_package(wheel))
        except importlib.metadata.PackageNotFoundError:
            with zipfile.ZipFile(wheel) as archive:
                archive.extractall(folder)
            print("from the kit:", wheel.name)


def _package(wheel: Path) -> str:
    return _normalised(wheel.name.partition("-")[0])


def _normalised(name: str) -> str:
    return re.sub(r"[-_.]+", "-", name).strip("-").lower()


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("action", choices=["gather", "unpack"])
    parser.add_argument("path", type=Path)
    parser.add_argument("--has", type=Path, help="names the packages to leave out, as `pip list` does on that machine")
    parser.add_argument("--python", default="3.12", help="the version on the GPU's machine")
    parser.add_argument("--machine", default="x86_64", help="its processor, as uname -m prints it")
    given = parser.parse_args()
    if given.action == "gather":
        gather(given.path, given.has, given.python, given.machine)
    else:
        unpack(given.path)
