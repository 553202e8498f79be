"""The manual is run, and kept in step with the code."""

import re
import subprocess
import sys
from pathlib import Path

import pytest

from coordinator_storage.submissions.transitions import TRANSITIONS

ROOT = Path(__file__).parent.parent
PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]
BLOCKS = [
    pytest.param(code, id=f"{page.stem}-{number}")
    for page in PAGES
    for number, code in enumerate(re.findall(r"^```python\n(.*?)^```", page.read_text(), re.S | re.M), 1)
]


def run_script(code, folder):
    (folder / "example.py").write_text(code)
    done = subprocess.run(
        [sys.executable, "example.py"], cwd=folder, capture_output=True, text=True, timeout=120
    )
    assert done.returncode == 0, done.stderr
    return done.stdout


@pytest.mark.parametrize("code", BLOCKS)
def test_each_example_runs(code, tmp_path):
    run_script(code, tmp_path)


def test_the_readme_example_answers_again_from_the_file_beside_a_hosts_own_storage_module(tmp_path):
    (tmp_path / "storage.py").write_text("raise SystemExit('the wrong storage was imported')")
    (code,) = BLOCKS[0].values
    assert run_script(code, tmp_path) == run_script(code, tmp_path) == "you said: hello\n"


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.stem)
def test_links_lead_to_files(page):
    targets = re.findall(r"\]\((?!https?:|#)([^)#]+)", page.read_text())
    assert [target for target in targets if not (page.parent / target).exists()] == []


def test_the_readme_lists_every_page():
    readme = (ROOT / "README.md").read_text()
    assert [page.name for page in PAGES[1:] if f"(docs/{page.name})" not in readme] == []


def test_the_lifecycle_diagram_is_the_transition_table():
    arrows = re.findall(r"^    (\w+) --> (\w+): (.+)$", (ROOT / "docs/lifecycle.md").read_text(), re.M)
    assert {(start, move): end for start, end, move in arrows} == TRANSITIONS
