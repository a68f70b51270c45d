"""The Python in each page of the manual runs, in order, as one script."""

import re
import runpy
from pathlib import Path

import pytest

ROOT = Path(__file__).parent.parent
PAGES = [page for page in [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))] if page.exists()]


@pytest.mark.filterwarnings("default::DeprecationWarning", "default::FutureWarning")
@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_page_code_runs_and_links_resolve(page, tmp_path, monkeypatch):
    text = page.read_text(encoding="utf-8")
    for target in re.findall(r"\]\((?!http)([^)#]+)", text):
        assert (page.parent / target).exists(), f"{page.name} links to {target}"
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("MPLBACKEND", "Agg")
    script = tmp_path / "page.py"
    script.write_text("\n".join(re.findall(r"^```python\n(.*?)^```", text, re.DOTALL | re.MULTILINE)), encoding="utf-8")
    runpy.run_path(str(script), run_name="__main__")


def test_the_demonstration_shows_both_slopes(capsys):
    runpy.run_path(str(ROOT / "examples/stars.py"))
    row = next(line for line in capsys.readouterr().out.splitlines() if line.startswith("log_temperature"))
    ordinary, _, _, robust, _, _ = map(float, row.split()[1:])
    assert ordinary < 0 < 2 < robust
