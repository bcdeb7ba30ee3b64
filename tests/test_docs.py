"""Every Python example in the docs runs as written. Those on one page share their variables."""

import re
import subprocess
import sys
from pathlib import Path

import pytest

from tests.support import environment_without_interpreter

ROOT = Path(__file__).parents[1]
PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]


def examples_of(page):
    return re.findall(r"^```python\n(.*?)^```", page.read_text(encoding="utf-8"), re.DOTALL | re.MULTILINE)


@pytest.mark.slow
@pytest.mark.hub
@pytest.mark.parametrize("page", [page for page in PAGES if examples_of(page)], ids=lambda page: page.name)
def test_examples_run(tmp_path, page):
    (tmp_path / "examples.py").write_text("\n".join(examples_of(page)), encoding="utf-8")
    result = subprocess.run(
        [sys.executable, "examples.py"],
        cwd=tmp_path,
        env=environment_without_interpreter(),
        capture_output=True,
        text=True,
    )
    assert result.returncode == 0, result.stderr


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_lead_somewhere(page):
    targets = re.findall(r"\]\((?!https?:|#)([^)#]+)", page.read_text(encoding="utf-8"))
    assert not [target for target in targets if not (page.parent / target).exists()]
