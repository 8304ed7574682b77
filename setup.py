"""The C files of each `native` folder become one module. Without a compiler, NumPy and torch do their work."""

from pathlib import Path

from setuptools import Extension, setup

HEADERS = list(Path("ringbatch/include").glob("*.h"))

setup(
    ext_modules=[
        Extension(
            ".".join([*folder.parent.parts, "_native"]),
            sorted(map(str, folder.glob("*.c"))),
            depends=sorted(map(str, [*folder.glob("*.h"), *folder.parent.glob("*.cuh"), *HEADERS])),
            extra_compile_args=["-std=c11", "-O3", "-Wall", "-Wextra"],
            optional=True,
        )
        for folder in sorted(Path("ringbatch").glob("*/native"))
    ]
)
