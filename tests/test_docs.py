"""The manual is run, and kept in step with the code.

Each page runs in a folder of its own. A `python` block is followed by an `output` block with what it prints,
and runs in this process, which is several times quicker. One that needs a process to itself begins with
`# name.py`, and is run by the page's `console` blocks. In what is expected, `...` stands for any text.
"""

import os
import re
import runpy
import subprocess
import sys
from pathlib import Path

import click
import pytest

from coordinator.cli import main
from coordinator_storage.submissions.transitions import TRANSITIONS

ROOT = Path(__file__).parent.parent
DOCS = ROOT / "docs"
PAGES = [ROOT / "README.md", *sorted(DOCS.rglob("*.md"))]
FENCE = re.compile(r"^```(\w*)\n(.*?)^```$", re.S | re.M)


def name_of(page):
    return page.relative_to(ROOT).as_posix()


def blocks_of(page, *languages):
    return [block for block in FENCE.findall(page.read_text()) if block[0] in languages]


def assert_prints(printed, expected):
    assert re.fullmatch(re.escape(expected).replace(re.escape("..."), ".*"), printed, re.S), printed


def run(command, folder):
    path = os.pathsep.join([str(Path(sys.executable).parent), os.environ["PATH"]])
    environment = {**os.environ, "PATH": path, "PYTEST_DISABLE_PLUGIN_AUTOLOAD": "1"}
    done = subprocess.run(
        command, shell=True, cwd=folder, env=environment, capture_output=True, text=True, timeout=120
    )
    assert done.returncode == (1 if command.startswith("CRASH=") else 0), done.stderr
    return done.stdout


@pytest.fixture
def run_example(tmp_path, monkeypatch, capsys):
    """Runs the folder's `example.py` in this process, and returns what it printed."""
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr("logging.basicConfig", lambda **_: None)  # It would outlast the test.

    def run_example():
        runpy.run_path("example.py", run_name="__main__")
        return capsys.readouterr().out

    return run_example


@pytest.mark.parametrize("page", [page for page in PAGES if blocks_of(page, "python")], ids=name_of)
def test_each_program_prints_what_its_page_says(page, tmp_path, run_example):
    unused = set()
    for language, text in blocks_of(page, "python", "output", "console"):
        if language == "python":
            named = re.match(r"# (\w+\.py)\n", text)
            name = named[1] if named else "example.py"
            assert name not in unused, "the program before this one was not run"
            unused = {each for each in unused if each not in text} | {name}
            (tmp_path / name).write_text(text)
        elif language == "output":
            assert_prints(run_example(), text)
            unused.remove("example.py")
        else:
            command, expected = text.removeprefix("$ ").split("\n", 1)
            assert_prints(run(command, tmp_path), expected)
            unused -= set(command.split())
    assert unused == set()


def test_the_readme_example_answers_again_from_the_file_beside_a_hosts_own_storage_module(tmp_path):
    (tmp_path / "storage.py").write_text("raise SystemExit('the wrong storage was imported')")
    _, code = blocks_of(ROOT / "README.md", "python")[0]
    for program in code, code.replace("you said", "the model was asked again"):
        (tmp_path / "example.py").write_text(program)
        assert run("python example.py", tmp_path) == "you said: hello\n"


def programs_of_release_1_0():
    text = (ROOT / "tests/programs-1.0.txt").read_text()
    found = re.findall(r"^## (\S+)\n\n```python\n(.*?)^```\n\n```output\n(.*?)^```$", text, re.S | re.M)
    assert len(found) == text.count("```python") > 0
    return [pytest.param(code, expected, id=name) for name, code, expected in found]


@pytest.mark.parametrize(("code", "expected"), programs_of_release_1_0())
def test_a_program_of_the_1_0_manual_prints_what_it_did(code, expected, tmp_path, run_example):
    (tmp_path / "example.py").write_text(code)
    assert_prints(run_example(), expected)


def prose_of(page):
    return FENCE.sub("", page.read_text())


def links_of(page):
    """The file and the anchor of each relative link."""
    targets = re.findall(r"\]\((?!https?:)([^)#]*)#?([^)]*)\)", prose_of(page))
    return [((page.parent / path).resolve() if path else page, anchor) for path, anchor in targets]


def anchors_of(page):
    headings = re.findall(r"^#+ (.+)$", prose_of(page), re.M)
    return {re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-") for heading in headings}


@pytest.mark.parametrize("page", PAGES, ids=name_of)
def test_links_lead_to_files_and_headings(page):
    broken = [
        (file, anchor)
        for file, anchor in links_of(page)
        if not file.exists() or (anchor and anchor not in anchors_of(file))
    ]
    assert broken == []


def test_the_index_lists_every_page():
    listed = {file for file, _ in links_of(DOCS / "README.md")}
    assert [page for page in PAGES if page.name != "README.md" and page.resolve() not in listed] == []


def test_the_table_of_commands_has_every_command():
    table = prose_of(DOCS / "reference/commands.md").split("\n## ")[0]
    listed = re.findall(r"`(\w+)`", " ".join(re.findall(r"^\| (.*?) \|", table, re.M)))
    assert sorted(listed) == sorted(main.list_commands(click.Context(main)))


def test_the_architecture_names_only_files_that_exist():
    paths = re.findall(r"`([\w/]+(?:\.py|/))`", prose_of(DOCS / "internals/architecture.md"))
    folders = ROOT, ROOT / "coordinator", ROOT / "storage/coordinator_storage"
    assert paths
    assert [path for path in paths if not any((folder / path).exists() for folder in folders)] == []


def test_the_readmes_figures_are_those_of_the_benchmark():
    readme = " ".join(prose_of(ROOT / "README.md").split())
    figures = re.search(
        r"(\S+) durable echo turns a second, against (\S+) for DBOS and (\S+) for huey", readme
    )
    lines = (DOCS / "performance.md").read_text().splitlines()
    assert any(set(figures.groups()) <= set(re.findall(r"\d[\d,.]*", line)) for line in lines)


def test_the_lifecycle_diagram_is_the_transition_table():
    arrows = re.findall(r"^    (\w+) --> (\w+): (.+)$", (DOCS / "internals/lifecycle.md").read_text(), re.M)
    assert {(start, move): end for start, end, move in arrows} == TRANSITIONS
