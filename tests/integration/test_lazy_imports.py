"""Tests that slow-loading dependencies are imported only on demand."""

import subprocess
import sys


def test_import_and_sampling_do_not_load_lazy_dependencies():
    script = "import sys, rdpd; rdpd.IID([1, 2, 4.5]).sample(); print(*sys.modules)"
    loaded_modules = subprocess.check_output([sys.executable, "-Pc", script], text=True).split()
    lazy_dependencies = {"sklearn", "pandas", "matplotlib", "dask", "scipy.stats", "scipy.optimize", "formulaic"}
    lazy_dependencies.add("narwhals")
    assert not lazy_dependencies & set(loaded_modules)
