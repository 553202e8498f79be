"""The research example, run as its reader would: each command opens the database afresh."""

import runpy
from pathlib import Path

EXAMPLE = str(Path(__file__).parents[2] / "examples" / "research.py")


def test_a_later_run_answers_each_question_and_nothing_is_said_twice(tmp_path, monkeypatch, capsys):
    def run(text):
        monkeypatch.setattr("sys.argv", [EXAMPLE, text])
        runpy.run_path(EXAMPLE, run_name="__main__")
        return capsys.readouterr().out.splitlines()

    monkeypatch.chdir(tmp_path)
    progress, question = run("read one line")
    assert progress == "Reading 4 sources."
    assert "Publish it?" in question
    assert run("unicode") == []

    report, next_progress, _ = run("yes")
    assert report.startswith("Report on 'read one line': ")
    assert "tokenize.tokenize" in report
    assert next_progress == progress
    assert run("no") == ["The report was not published."]
    assert run("yes") == ["There is no question to answer."]
