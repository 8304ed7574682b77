"""The simulated driver's switches and counters, as attributes. gpu.h lists them."""

import ctypes
import os

VARIABLE = "RINGBATCH_REHEARSAL"
REHEARSING = VARIABLE in os.environ


class Knobs:
    def __init__(self):
        vars(self).update(_library=ctypes.CDLL("libcuda.so.1"), _defaults={})

    def __getattr__(self, name):
        return self._variable(name).value

    def __setattr__(self, name, value):
        self._defaults.setdefault(name, getattr(self, name))
        self._variable(name).value = value

    def reset(self):
        for name, value in self._defaults.items():
            self._variable(name).value = value

    def _variable(self, name):
        return (ctypes.c_size_t if name == "last_copy_source" else ctypes.c_int).in_dll(self._library, name)
