"""The shape of the package: which way imports run, what is public, and what a wheel holds."""

import ast
import os
import re
import shutil
import subprocess
import sys
import venv
import zipfile

import pytest

import ringbatch as rb
from tests.support.helpers import ROOT, run
from tests.support.isolation import need

# A part imports only from parts on earlier lines.
LAYERS = """
version errors
runtime
frames
ring transform
protocol
video
ingest producer consumer
daemon files embedded
cluster
__init__
cli
__main__
"""
LEVELS = {part: level for level, line in enumerate(LAYERS.splitlines()) for part in line.split()}

# Converts a frame from Python and one from C, and prints where the package is and how many C modules it has.
FIRST_USE = """
import pathlib, subprocess, sys
import numpy as np
import ringbatch as rb

subprocess.run(["cc", "raw_pipe.c", f"-I{rb.get_include()}", "-o", "raw_pipe"], check=True)
image = np.arange(3 * 200 * 300).astype(np.uint8).reshape(3, 200, 300)
streams = {"raw": "uint8[3,200,300]", "cam": {"spec": "float32[3,200,300]", "convert": {"layout": "chw", "scale": 2}}}
with rb.Server({"streams": streams, "device": "cpu"}), rb.Producer("robot", "cam") as producer:
    producer.push(image)
    subprocess.run(["./raw_pipe", "robot", "raw", str(image.nbytes)], input=image.tobytes(), check=True)
    assert (rb.Consumer("robot", "raw").get(30).tensor[0].numpy() == image).all()
    assert (rb.Consumer("robot", "cam").get(30).tensor[0].numpy() == 2.0 * image).all()
    subprocess.run([pathlib.Path(sys.executable).with_name("ringbatch"), "status", "robot"], check=True)
print(rb.get_include(), sum(name.endswith("._native") for name in sys.modules if name.startswith("ringbatch.")))
"""


def part_of(module):
    return [*module.split("."), "__init__"][1]


def imported_parts(path):
    for node in ast.walk(ast.parse(path.read_text())):
        if isinstance(node, ast.Import | ast.ImportFrom):
            prefix = f"{node.module}." if isinstance(node, ast.ImportFrom) else ""
            modules = (f"{prefix}{name.name}" for name in node.names)
            yield from (part_of(module) for module in modules if module.partition(".")[0] == "ringbatch")


def copy_of_sources(folder):
    source = folder / "source"
    shutil.copytree(ROOT / "ringbatch", source / "ringbatch", ignore=shutil.ignore_patterns("*.so", "__pycache__"))
    for name in ("pyproject.toml", "setup.py", "README.md"):
        shutil.copy(ROOT / name, source)
    return source


def built_wheel(folder):
    source = copy_of_sources(folder)
    build = "from setuptools import build_meta; build_meta.build_wheel('..')"
    subprocess.run([sys.executable, "-c", build], cwd=source, check=True)
    return next(folder.glob("*.whl"))


def manylinux_wheel(folder):
    """As docs/deployment.md makes it."""
    path = os.pathsep.join([os.path.dirname(sys.executable), os.environ["PATH"]])
    subprocess.run(["auditwheel", "repair", "-w", folder, built_wheel(folder)], env={"PATH": path}, check=True)
    return next(folder.glob("*manylinux*.whl"))


def git_url(folder):
    """Of a repository with what a commit of the working tree would hold."""
    need(shutil.which("git"), "git")
    source = copy_of_sources(folder)
    shutil.copy(ROOT / ".gitignore", source)
    author = "-c", "user.name=test", "-c", "user.email=test@example.com", "-c", "commit.gpgsign=false"
    for command in ("init", "-q"), ("add", "."), (*author, "commit", "-qm", "Test"):
        subprocess.run(["git", *command], cwd=source, check=True)
    return f"git+{source.as_uri()}"


def test_imports_run_one_way():
    wrong = [
        (str(path), part)
        for path in (ROOT / "ringbatch").rglob("*.py")
        for own in [part_of(".".join(path.relative_to(ROOT).with_suffix("").parts))]
        for part in imported_parts(path)
        if part != own and LEVELS[part] >= LEVELS[own]
    ]
    assert not wrong


def test_every_public_name_exists_and_is_in_the_manual():
    listing = (ROOT / "docs/architecture.md").read_text()
    assert all(getattr(rb, name) and f"`{name}`" in listing for name in rb.__all__)


def test_the_version_is_the_same_everywhere():
    assert run("--version").stdout == f"ringbatch {rb.__version__}\n"
    assert re.search(r"^## (.*)", (ROOT / "CHANGELOG.md").read_text(), re.M)[1] == rb.__version__
    assert all(rb.__version__ in (ROOT / "ros" / name).read_text() for name in ("setup.py", "package.xml"))


@pytest.mark.slow
def test_a_wheel_has_the_package_alone_and_its_types(tmp_path):
    names = zipfile.ZipFile(built_wheel(tmp_path)).namelist()
    assert "ringbatch/py.typed" in names and all(name.startswith(("ringbatch/", "ringbatch-")) for name in names)


@pytest.mark.slow
@pytest.mark.parametrize(("form", "compiler"), [("git", "cc"), ("git", "false"), ("manylinux", "false")])
def test_it_installs_and_runs_outside_the_checkout(tmp_path, form, compiler):
    need(shutil.which("cc"), "a C compiler")
    package = manylinux_wheel(tmp_path) if form == "manylinux" else git_url(tmp_path)
    venv.create(tmp_path / "venv")
    (packages,) = (tmp_path / "venv").glob("lib/*/site-packages")
    # It borrows this Python's dependencies. Their .pth files, which lead to the checkout, are not read.
    (packages / "borrowed.pth").write_text("\n".join(path for path in sys.path if path.endswith("-packages")))
    environment = os.environ | {"CC": compiler, "PYTHONPATH": ""}

    def python(*arguments):
        command = tmp_path / "venv/bin/python", *arguments
        result = subprocess.run(command, cwd=tmp_path, env=environment, capture_output=True, text=True)
        assert result.returncode == 0, result.stdout + result.stderr
        return result.stdout

    python("-m", "pip", "install", "--no-index", "--no-deps", "--no-build-isolation", "--ignore-installed", package)
    shutil.rmtree(tmp_path / "source")
    shutil.copy(ROOT / "producers/raw_pipe.c", tmp_path)
    include, modules = python("-c", FIRST_USE).splitlines()[-1].rsplit(maxsplit=1)
    assert include == str(packages / "ringbatch/include")
    assert int(modules) == (
        len(list(ROOT.glob("ringbatch/*/native"))) if compiler == "cc" or form == "manylinux" else 0
    )
