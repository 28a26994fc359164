import json
import shutil

import pytest

TINY = ["densenet-bc-10", "--input", "4x3x16x16"]


def test_profile(command, tmp_path):
    page = tmp_path / "a report.html"
    code, out, _ = command("profile", *TINY, "--optimizer", "AdamW", "--html", page)
    assert (code, "optimizer state" in out, "<svg" in page.read_text()) == (0, True, True)
    lean = json.loads(command("profile", *TINY, "--budget", "80%", "--json")[1])
    assert lean["peak_bytes"] <= 0.81 * lean["plain"]["peak_bytes"]
    forward = json.loads(command("profile", *TINY, "--inference", "--json")[1])
    assert forward["peak_bytes"] < lean["peak_bytes"]
    lean = json.loads(command("profile", *TINY, "--inference", "--budget", "min", "--json")[1])
    assert lean["peak_bytes"] < forward["peak_bytes"] / 2


@pytest.mark.parametrize(
    ("name", "start"), [("g.dot", b"digraph"), ("g.svg", b"<?xml"), ("g.PNG", b"\x89PNG")]
)
def test_graph(command, tmp_path, name, start):
    if name != "g.dot" and not shutil.which("dot"):
        pytest.skip("Graphviz is not installed")
    assert command("graph", *TINY, "-o", tmp_path / name)[0] == 0
    assert (tmp_path / name).read_bytes().startswith(start)


def test_bad_options_are_refused_before_the_model_is_loaded(command, tmp_path, monkeypatch):
    monkeypatch.setenv("PATH", str(tmp_path))
    for text, *arguments in [
        ("can't be written", "profile", "--html", tmp_path / "missing" / "p.html"),
        ("can't be written", "profile", "--html", tmp_path),
        ("none of sgd", "profile", "--optimizer", "lion"),
        ("can't be written", "graph", "-o", tmp_path / "missing" / "g.dot"),
        ("must end in", "graph", "-o", tmp_path / "g.txt"),
        ("apt install graphviz", "graph", "-o", tmp_path / "g.svg"),
    ]:
        code, out, error = command(*arguments, "no-such-model")
        assert (code, out, text in error) == (2, "", True), error
    assert not list(tmp_path.iterdir())


def test_a_shape_that_the_model_does_not_take(command):
    code, _, error = command("profile", "densenet-bc-10", "--input", "4x5x16x16")
    assert (code, "--input 16x3x32x32" in error) == (2, True)
