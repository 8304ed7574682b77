"""The shape of the package: which way imports run, what is public, and what a wheel holds."""

import ast
import subprocess
import sys
import zipfile

import ringbatch as rb
from tests.support.helpers import ROOT

# A part imports only from parts on earlier lines.
LAYERS = """
errors forks graph_capture
checks children
deadline frames
settings converter sources
ledger
memory
wire batch stream
producer consumer daemon contact_sheet
ring sync cluster recording
dataset
__init__
bench demo doctor
cli
__main__
"""
LEVELS = {part: level for level, line in enumerate(LAYERS.splitlines()) for part in line.split()}


def imported_parts(path):
    for node in ast.walk(ast.parse(path.read_text())):
        if isinstance(node, ast.Import | ast.ImportFrom):
            prefix = f"{node.module}." if isinstance(node, ast.ImportFrom) else ""
            for package, part, *_ in (f"{prefix}{name.name}.__init__".split(".") for name in node.names):
                if package == "ringbatch":
                    yield part


def test_imports_run_one_way():
    wrong = [
        (str(path), part)
        for path in (ROOT / "ringbatch").rglob("*.py")
        for own in [path.relative_to(ROOT).parts[1].removesuffix(".py")]
        for part in imported_parts(path)
        if part != own and LEVELS[part] >= LEVELS[own]
    ]
    assert not wrong


def test_every_public_name_exists_and_is_in_the_manual():
    listing = (ROOT / "docs/architecture.md").read_text()
    assert all(getattr(rb, name) and f"`{name}`" in listing for name in rb.__all__)


def test_a_wheel_has_the_package_alone_and_its_types(tmp_path):
    subprocess.run([sys.executable, "-m", "hatchling", "build", "-t", "wheel", "-d", tmp_path], cwd=ROOT, check=True)
    names = zipfile.ZipFile(next(tmp_path.glob("*.whl"))).namelist()
    assert "ringbatch/py.typed" in names and all(name.startswith(("ringbatch/", "ringbatch-")) for name in names)
