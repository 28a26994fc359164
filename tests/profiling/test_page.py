"""The HTML report, in a real browser."""

import itertools
import re
import shutil

import pytest
import torch
from oracle import AWKWARD_NAMES, awkwardly_named, tower
from playwright.sync_api import sync_playwright
from workloads import UnrolledLSTM

import memfit
from memfit.profiling.curve import Point
from memfit.utils.units import format_bytes

BROWSER = next(
    filter(None, map(shutil.which, ["chromium", "chromium-browser", "google-chrome"])), None
)


@pytest.fixture(scope="module")
def browser():
    if BROWSER is None:
        pytest.skip("Chromium is not installed")
    with sync_playwright() as playwright:
        yield playwright.chromium.launch(executable_path=BROWSER)


@pytest.fixture
def show(browser, tmp_path):
    """Opens a report, which must raise no error and ask for nothing but itself."""
    context, requests, errors = browser.new_context(offline=True), [], []

    def show(profile, in_notebook=False):
        path = tmp_path / "report.html"
        if in_notebook:
            path.write_text(f"<meta charset=utf-8>{profile._repr_html_()}", encoding="utf-8")
        else:
            profile.save_html(path)
        page = context.new_page()
        page.on("request", lambda request: requests.append(request.url))
        page.on("pageerror", lambda error: errors.append(error))
        page.goto(path.as_uri())
        return page.frames[-1] if in_notebook else page

    yield show
    context.close()
    assert (len(requests), errors) == (1, [])


def column(page, section, number):
    return page.locator(f"#{section} tbody td:nth-child({number})").all_text_contents()


def test_sorting_folding_filtering_pointing_and_copying(show):
    profile = memfit.profile(tower(depth=2), torch.randn(256, 64))
    page = show(profile)
    assert page.locator("svg").count() == 3
    assert column(page, "modules", 1)[:5] == ["(all)", "0", "0.first", "0.middle", "0.second"]
    page.click("#modules th:has-text('parameters')")
    page.click("#modules th:has-text('parameters')")
    assert column(page, "modules", 1)[:4] == ["(all)", "2", "0", "0.middle"]
    page.click("#modules tbody tr:nth-child(3) .toggle")
    assert column(page, "modules", 1)[:4] == ["(all)", "2", "0", "1"]

    page.fill("#saved input", "GELU")
    assert column(page, "saved", 1) == ["0.middle", "1.middle"]
    page.locator("#timeline svg").first.hover()
    assert re.match(r"[\d.]+ KiB . backward", page.locator("figcaption").first.text_content())
    page.click(".copy")
    page.wait_for_selector("text=Copied")
    assert page.evaluate("String(getSelection())").startswith("memfit.optimize(model, budget=")

    colours = []
    for scheme in ("light", "dark"):
        page.emulate_media(color_scheme=scheme)
        colours.append(page.evaluate("getComputedStyle(document.querySelector('svg text')).fill"))
    assert colours[0] != colours[1]


@pytest.mark.parametrize("in_notebook", [False, True])
def test_names_stay_text(show, in_notebook):
    profile = memfit.profile(awkwardly_named(), torch.ones(2, 4))
    page = show(profile, in_notebook)
    assert column(page, "modules", 1) == ["(all)", *AWKWARD_NAMES.values()]
    assert page.locator("img, script").count() == 2
    assert all(name in str(profile) for name in list(AWKWARD_NAMES.values())[1:])
    assert "\x1b" not in str(profile)


@pytest.mark.cpu_only("an accelerator fuses each cell, which makes the tape short")
def test_a_long_tape_makes_a_short_page(show, monkeypatch):
    monkeypatch.setattr("memfit.profiling.curve.BUDGETS", 1)
    profile = memfit.profile(UnrolledLSTM(8, 2), torch.randn(48, 4, 8))
    assert len(profile.saved) > 1000
    assert show(profile).locator("*").count() < 1500


def test_a_path_that_cannot_be_written_is_refused_before_the_search(tmp_path):
    profile = memfit.profile(tower(depth=1), torch.ones(2, 64))
    for path in (tmp_path, tmp_path / "missing" / "report.html"):
        with pytest.raises(OSError, match="can't be written"):
            profile.save_html(path)
    assert "frontier" not in vars(profile)
    assert not list(tmp_path.iterdir())


def test_each_timeline_says_when_its_peak_comes_and_what_it_is(show):
    profile = memfit.profile(tower(depth=2), torch.randn(256, 64))
    sentences = show(profile).locator("#timeline .peak").all_text_contents()
    for sentence, variant in zip(sentences, [profile.plain, profile.optimized], strict=True):
        peak = max(variant.timeline, key=lambda entry: entry.bytes)
        assert f"at {peak.op}" in sentence
        assert f"{format_bytes(peak.breakdown['activations'])} of activations" in sentence


@pytest.mark.parametrize("growth", [1.02, 1.2, 2.5])
def test_no_two_labels_overlap_where_the_frontier_is_crowded(show, growth):
    profile = memfit.profile(tower(depth=2), torch.randn(256, 64))
    points = [Point(int(2**20 * growth**i), 1.2 - i / 500) for i in range(11)]
    vars(profile)["frontier"] = [*points, Point(8 * points[-1].bytes, 1.0)]
    boxes = [text.bounding_box() for text in show(profile).locator("#frontier svg text").all()]
    assert len(boxes) > 12
    for a, b in itertools.combinations(boxes, 2):
        sides = ("x", "width"), ("y", "height")
        assert any(a[at] + a[size] <= b[at] or b[at] + b[size] <= a[at] for at, size in sides)
