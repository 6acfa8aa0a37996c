"""Builds the decoding core. It is a plain C library, so one wheel serves every Python."""

import zlib
from pathlib import Path

from setuptools import Extension, setup
from setuptools.command.bdist_wheel import bdist_wheel
from setuptools.command.build_ext import build_ext

CORE = Path("dali_lifecycle/video/decoding/core")
FILES = sorted([*CORE.glob("*.h"), *CORE.glob("*.cpp")])
# The filters' weights must come out as NumPy's do, so no multiplication is fused with an addition.
FLAGS = ["-std=c++17", "-O3", "-g1", "-fwrapv", "-ffp-contract=off", "-fvisibility=hidden"]


class BuildLibrary(build_ext):
    def get_ext_filename(self, fullname: str) -> str:
        return f"{Path(*fullname.split('.'))}.so"


class WheelForEveryPython(bdist_wheel):
    def get_tag(self) -> tuple[str, str, str]:
        return "py3", "none", super().get_tag()[2]


checksum = zlib.crc32(b"".join(file.read_bytes() for file in FILES))
core = Extension(
    "dali_lifecycle.video.decoding._native",
    [str(CORE / "core.cpp")],
    depends=list(map(str, FILES)),
    define_macros=[("SOURCE_CHECKSUM", f"{checksum}u")],
    extra_compile_args=[*FLAGS, "-pthread"],
    extra_link_args=["-pthread"],
    optional=True,  # Without a compiler the package still installs, and decodes in Python.
)
setup(ext_modules=[core], cmdclass={"build_ext": BuildLibrary, "bdist_wheel": WheelForEveryPython})
