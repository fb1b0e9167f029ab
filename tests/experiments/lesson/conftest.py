import io
import shutil
from dataclasses import replace

import pytest
from matplotlib.image import imsave

from experiments import report
from experiments.harness import specs
from experiments.harness.shipped import Shipped
from experiments.kv_memory import measuring as kv_memory
from experiments.latency import measuring as latency
from experiments.render import gallery, slide_picture
from tests.support import GPT2, HOSTILE, QWEN3

BLANK_SVG = b'<svg xmlns="http://www.w3.org/2000/svg" width="16" height="9"/>'


def blank_if_shipped(chart, result, *rest, save=gallery.save_figure, **options):
    """Layout is slow. A slow test lays the shipped results' figures out, and this only builds them."""
    with pytest.MonkeyPatch.context() as patch:
        if isinstance(result, Shipped):
            leave_blank(patch)
            options["phones"] = False
        return save(chart, result, *rest, **options)


def leave_blank(patch):
    png = io.BytesIO()
    imsave(png, [[0] * 320] * 180, format="png")
    patch.setattr(gallery, "_svg", lambda *_: BLANK_SVG)
    patch.setattr(gallery, "_png", lambda *_: png.getvalue())
    patch.setattr(slide_picture, "of", lambda *_: slide_picture.SlidePicture(png.getvalue(), ""))


def make_tiny(patch):
    sweep = replace(latency.PROFILES["quick"], contexts=(16, 200, 64), batches=(1, 2), repeats=2, prefill_repeats=2)
    patch.setitem(specs.PRESETS, HOSTILE, (GPT2, ""))
    patch.setitem(specs.PRESETS, "qwen3-tiny", (replace(QWEN3, context_length=256), ""))
    patch.setitem(latency.PROFILES, "quick", sweep)
    patch.setitem(kv_memory.PROFILES, "quick", ((16, 200), (1,)))


@pytest.fixture
def tiny_report(monkeypatch):
    """The presets and the profile that `folder` was measured with, for a report that reads its options again."""
    make_tiny(monkeypatch)


@pytest.fixture(scope="session")
def folder(tmp_path_factory):
    """A report, measured here, on two tiny models of which one has a hostile name. Shipped results fill the rest."""
    out = tmp_path_factory.mktemp("report")
    with pytest.MonkeyPatch.context() as patch:
        make_tiny(patch)
        patch.setattr(gallery, "save_figure", blank_if_shipped)
        report.main(["--models", HOSTILE, "qwen3-tiny", "--device", "cpu", "--out", str(out)])
    return out


@pytest.fixture
def no_layout(monkeypatch):
    """Findings and tables, but empty pictures: laying the figures out takes most of a redraw."""
    leave_blank(monkeypatch)


@pytest.fixture(scope="module")
def browser():
    found = next(filter(None, map(shutil.which, ("chromium", "chromium-browser", "google-chrome"))), None)
    if not found:
        pytest.skip("needs Chromium on the PATH")
    from playwright.sync_api import sync_playwright

    with sync_playwright() as playwright:
        yield playwright.chromium.launch(executable_path=found, args=["--disable-quic", "--no-pings"])


def opened(browser, path, width=1280, **options):
    """The page, and a list that gathers its errors and its requests for anything but itself."""
    page = browser.new_page(viewport={"width": width, "height": 800}, **options)
    faults = []
    page.on("console", lambda message: message.type == "error" and faults.append(message.text))
    page.on("pageerror", faults.append)
    page.on(
        "request",
        lambda r: r.url.partition("?")[0] == path.as_uri() or r.url.startswith("data:") or faults.append(r.url),
    )
    page.goto(path.as_uri())
    return page, faults
