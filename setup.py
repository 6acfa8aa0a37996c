"""Builds the decoding core. It is a plain C library, so one wheel serves every Python."""

import zlib
from pathlib import Path

from setuptools import Extension, setup
from setuptools.command.bdist_wheel import bdist_wheel
from setuptools.command.build_ext import build_ext
from setuptools.command.build_py import build_py

CORE = Path("dali_lifecycle/video/decoding/core")
FILES = sorted([*CORE.glob("*.h"), *CORE.glob("*.cpp")])
# The filters' weights must come out as NumPy's do, so no multiplication is fused with an addition.
FLAGS = ["-std=c++17", "-O3", "-g1", "-fwrapv", "-ffp-contract=off", "-fvisibility=hidden"]

STARTUP = "_dali_lifecycle_startup"
PTH_LINE = (
    f"import os; os.environ.get('DALI_LIFECYCLE_RUN') and __import__('{STARTUP}').watch_imports()\n"
)


class BuildWithStartup(build_py):
    """Adds a `.pth` file, so that `dali-lifecycle run` also covers a Python with its own path."""

    def run(self) -> None:
        super().run()
        self.mkpath(self.build_lib)
        module = Path(self.build_lib, f"{STARTUP}.py")
        self.copy_file("dali_lifecycle/_run/startup/sitecustomize.py", str(module))
        module.with_suffix(".pth").write_text(PTH_LINE)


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
steps = {
    "build_py": BuildWithStartup,
    "build_ext": BuildLibrary,
    "bdist_wheel": WheelForEveryPython,
}
setup(ext_modules=[core], cmdclass=steps)
