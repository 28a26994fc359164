import sys

import pytest

from memfit.cli import main


@pytest.fixture
def command(monkeypatch, capsys):
    """Gives the exit code, the output and the errors."""

    def run(*arguments):
        monkeypatch.setattr(sys, "argv", ["memfit", *map(str, arguments)])
        with pytest.raises(SystemExit) as stop:
            main()
        return stop.value.code, *capsys.readouterr()

    return run
