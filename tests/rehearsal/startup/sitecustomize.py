"""Python runs this at its start. It installs the rehearsal's kernels if torch is imported, and imports nothing else."""

import importlib.util
import sys


class _AfterTorch:
    def find_spec(self, name, path, target=None):
        if name != "torch":
            return None
        sys.meta_path.remove(self)
        spec = importlib.util.find_spec(name)
        sys.meta_path.insert(0, self)  # A program may look for torch without importing it.
        load = spec.loader.exec_module

        def load_with_kernels(module):
            load(module)
            importlib.import_module("tests.rehearsal.kernels").install()

        spec.loader.exec_module = load_with_kernels
        return spec


sys.meta_path.insert(0, _AfterTorch())
