import subprocess
import sys

import pytest

from dali_mix.cli import COMMANDS, doctor, main


def failing(error):
    def run(arguments):
        raise error

    return run


@pytest.mark.parametrize("argv", [[], ["--help"]])
def test_help_lists_the_commands(argv, capsys):
    with pytest.raises(SystemExit, match="0"):
        main(argv)
    first_words = {line.split()[0] for line in capsys.readouterr().out.splitlines() if line}
    assert first_words >= set(COMMANDS)


@pytest.mark.parametrize("command", COMMANDS)
def test_each_command_has_help(command, capsys):
    with pytest.raises(SystemExit, match="0"):
        main([command, "--help"])
    assert capsys.readouterr().out.startswith(f"usage: dali-mix {command}")


def test_an_unknown_command_lists_the_known(capsys):
    with pytest.raises(SystemExit, match="2"):
        main(["prevue"])
    assert "preview" in capsys.readouterr().err


@pytest.mark.parametrize("kind", [ValueError, FileNotFoundError, ImportError, RuntimeError])
def test_a_mistake_is_one_line_unless_the_traceback_is_asked_for(kind, monkeypatch, capsys):
    monkeypatch.setattr(doctor, "run", failing(kind("expected this, got that")))
    assert main(["doctor"]) == 1
    assert capsys.readouterr() == ("", "dali-mix: expected this, got that\n")
    with pytest.raises(kind):
        main(["doctor", "--traceback"])


def test_a_bug_keeps_its_traceback(monkeypatch):
    monkeypatch.setattr(doctor, "run", failing(KeyError("bug")))
    with pytest.raises(KeyError):
        main(["doctor"])


def test_ctrl_c_ends_cleanly(monkeypatch, capsys):
    monkeypatch.setattr(doctor, "run", failing(KeyboardInterrupt()))
    assert main(["doctor"]) == 130
    assert capsys.readouterr().err.strip() == "dali-mix: interrupted"


def test_runs_as_a_module_and_passes_on_the_status(tmp_path):
    command = [sys.executable, "-m", "dali_mix", "preview", tmp_path / "gone"]
    result = subprocess.run(command, capture_output=True, text=True)
    assert result.returncode == 1
    assert result.stderr.endswith("gone does not exist\n")
    assert result.stderr.count("\n") == 1
