"""The shape of the package: which way imports run, what is public, and what a wheel holds."""

import ast
import os
import shutil
import subprocess
import sys
import zipfile

import ringbatch as rb
from tests.support.helpers import ROOT

# A part imports only from parts on earlier lines.
LAYERS = """
errors forks graph_capture
checks
deadline frames
turn
ring transform
protocol
ingest producer consumer
daemon files ring.embedded
cluster
__init__
cli
__main__
"""
LEVELS = {part: level for level, line in enumerate(LAYERS.splitlines()) for part in line.split()}


def part_of(module):
    names = [*module.split("."), "__init__"]
    return "ring.embedded" if names[1:3] == ["ring", "embedded"] else names[1]


def imported_parts(path):
    for node in ast.walk(ast.parse(path.read_text())):
        if isinstance(node, ast.Import | ast.ImportFrom):
            prefix = f"{node.module}." if isinstance(node, ast.ImportFrom) else ""
            modules = (f"{prefix}{name.name}" for name in node.names)
            yield from (part_of(module) for module in modules if module.partition(".")[0] == "ringbatch")


def built_wheel(folder, **environment):
    source = folder / "source"
    shutil.copytree(ROOT / "ringbatch", source / "ringbatch", ignore=shutil.ignore_patterns("*.so", "__pycache__"))
    for name in ("pyproject.toml", "setup.py", "README.md"):
        shutil.copy(ROOT / name, source)
    build = "from setuptools import build_meta; build_meta.build_wheel('..')"
    subprocess.run([sys.executable, "-c", build], cwd=source, env=os.environ | environment, check=True)
    return next(folder.glob("*.whl"))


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


def test_a_wheel_has_the_package_alone_and_its_types(tmp_path):
    names = zipfile.ZipFile(built_wheel(tmp_path)).namelist()
    assert "ringbatch/py.typed" in names and all(name.startswith(("ringbatch/", "ringbatch-")) for name in names)
