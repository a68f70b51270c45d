"""Build the kernels. Those under `_kernels/simd` are compiled once for each instruction set."""

import os
import shutil
import sys
import sysconfig
from pathlib import Path

import numpy
from Cython.Build import cythonize
from setuptools import Extension, setup

KERNELS = Path("rdpd/_kernels")
GENERATED = Path("build/generated")
RUNTIME = "rdpd._kernels._cython_runtime"
MSVC = sys.platform == "win32"

# Never -ffast-math: it breaks the range reduction in `exp`, and flushes denormals for the whole process.
FLAGS = ["/O2"] if MSVC else ["-O3", "-g0", "-fno-trapping-math", "-fno-math-errno", "-fno-wrapv"]
# A build for `./run sanitize`, which checks every memory access.
CHECKED = bool(os.environ.get("RDPD_SANITIZE"))
FLAGS += ["-g1", "-fsanitize=address"] * CHECKED
# Name: (doubles in a vector, flags).
INSTRUCTION_SETS: dict[str, tuple[int, list[str]]] = {"baseline": (2, [])}
if sysconfig.get_platform().endswith(("x86_64", "amd64")):
    AVX2 = ["-mavx2", "-mfma"]
    AVX512 = [*AVX2, "-mavx512f", "-mavx512dq", "-mavx512vl", "-mavx512bw", "-mprefer-vector-width=512"]
    INSTRUCTION_SETS["avx2"] = (4, ["/arch:AVX2"] if MSVC else AVX2)
    INSTRUCTION_SETS["avx512"] = (8, ["/arch:AVX512"] if MSVC else AVX512)


def build_extension(name: str, sources: list[str], width: int = 2, flags: list[str] | None = None) -> Extension:
    return Extension(
        name,
        sources,
        include_dirs=[numpy.get_include()],
        define_macros=[("Py_LIMITED_API", "0x030E0000"), ("VECTOR_WIDTH", str(width))],
        extra_compile_args=FLAGS + (flags or []),
        py_limited_api=True,
        depends=["setup.py"],
    )


def build_variants(module: Extension) -> list[Extension]:
    package, _, name = module.name.rpartition(".")
    if not package.endswith(".simd"):
        return [module]
    built = []
    for instruction_set, (width, flags) in INSTRUCTION_SETS.items():
        # Object files are named after their source, and MSVC's import libraries after its directory and the module.
        source = GENERATED / instruction_set / f"{name}.c"
        source.parent.mkdir(exist_ok=True)
        shutil.copy2(module.sources[0], source)
        (KERNELS / "simd" / instruction_set).mkdir(exist_ok=True)
        built.append(build_extension(f"{package}.{instruction_set}.{name}", [str(source)], width, flags))
    return built


modules = cythonize(
    [build_extension(".".join(path.with_suffix("").parts), [str(path)]) for path in sorted(KERNELS.rglob("*.pyx"))]
    + [build_extension(RUNTIME, [str(KERNELS / "_cython_runtime.c")])],
    build_dir=str(GENERATED),
    shared_utility_qualified_name=RUNTIME,
    compiler_directives={
        "language_level": 3,
        "boundscheck": CHECKED,
        "wraparound": False,
        "initializedcheck": CHECKED,
        "cdivision": True,
        "auto_pickle": False,
        "binding": False,
    },
)
setup(
    ext_modules=[variant for module in modules for variant in build_variants(module)],
    options={
        "bdist_wheel": {"py_limited_api": "cp314"},
        # An editable install would otherwise compile into a temporary directory, and so recompile every kernel.
        "build": {"build_lib": "build/lib"},
        "build_ext": {"build_lib": "build/lib", "parallel": os.cpu_count()},
    },
)
