"""Kernels that are compiled once for each instruction set; importing this package picks the build."""

import os
from pathlib import Path

import numpy as np

_HERE = Path(__file__).parent
# NumPy's names of the x86-64 microarchitecture levels that each build needs.
_REQUIREMENTS: dict[str, set[str]] = {"avx512": {"X86_V4"}, "avx2": {"X86_V3"}, "baseline": set()}
_EXTENSIONS = np.show_config(mode="dicts").get("SIMD Extensions", {})  # NumPy omits empty entries
_CPU_FEATURES = {*_EXTENSIONS.get("baseline", ()), *_EXTENSIONS.get("found", ())}

AVAILABLE = [name for name, features in _REQUIREMENTS.items() if (_HERE / name).is_dir() and features <= _CPU_FEATURES]
if not AVAILABLE:
    raise ImportError(f"rdpd's kernels are not built in {_HERE}. Run `pip install -e .`, or leave the checkout.")

INSTRUCTION_SET = os.environ.get("RDPD_SIMD") or AVAILABLE[0]
if INSTRUCTION_SET not in AVAILABLE:
    raise ImportError(f"RDPD_SIMD is {INSTRUCTION_SET!r}, but this machine can run only {AVAILABLE}.")

__path__.append(str(_HERE / INSTRUCTION_SET))
