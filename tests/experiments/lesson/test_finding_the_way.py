"""A reader on a phone never loses their place: between the pages and the languages, with Back and with reload."""

import re
from urllib.parse import parse_qs, urlparse

import pytest

from tests.experiments.lesson.conftest import opened

PHONE = 390
LINE = 30  # pixels


@pytest.fixture
def phone(browser, folder):
    page, faults = opened(browser, folder / "index.zh.html", PHONE, has_touch=True)
    yield page
    page.close()
    assert [fault for fault in faults if not str(fault).startswith(folder.as_uri())] == []


def top(page, selector):
    return page.eval_on_selector(selector, "element => element.getBoundingClientRect().top")


def read_at(page, selector, height=300):
    """Scroll as a reader does, and let the page notice."""
    page.evaluate("by => scrollBy(0, by)", top(page, selector) - height)
    page.evaluate("() => new Promise(done => requestAnimationFrame(() => requestAnimationFrame(done)))")


def tap(page, selector):
    """Playwright's own tap would scroll first, as no finger does."""
    box = page.eval_on_selector(selector, "element => element.getClientRects()[0].toJSON()")
    assert 0 <= box["top"] < 800, f"{selector} is not on the screen"
    page.touchscreen.tap(box["left"] + box["width"] / 2, box["top"] + box["height"] / 2)


def follow(page, selector, file):
    tap(page, selector)
    page.wait_for_url(re.compile(f"/{re.escape(file)}"))


def wait_until_at(page, selector, height=300, within=LINE):
    distance = f"Math.abs(document.querySelector({selector!r})?.getBoundingClientRect().top - {height})"
    page.wait_for_function(f"document.readyState === 'complete' && {distance} <= {within}", timeout=10_000)


def test_a_terms_meaning_opens_in_place(phone):
    term = "#section-rope .published a.term[title*=小说]"
    read_at(phone, term)
    address, entries = phone.url, phone.evaluate("history.length")
    tap(phone, term)
    box = phone.locator("#meaning").bounding_box()
    assert phone.inner_text("#meaning").startswith("LAMBADA 读完一段小说")
    assert 300 < box["y"] < 400 and box["x"] >= 0 and box["x"] + box["width"] <= PHONE
    assert top(phone, term) == pytest.approx(300, abs=1)
    assert (phone.url, phone.evaluate("history.length")) == (address, entries)
    tap(phone, term)
    assert phone.is_hidden("#meaning")
    read_at(phone, term, 770)
    phone.press(term, "Enter")
    box = phone.locator("#meaning").bounding_box()
    assert box["y"] + box["height"] <= top(phone, term)  # there is no room below
    phone.keyboard.press("Escape")
    assert phone.is_hidden("#meaning")


def test_the_lesson_and_the_evidence_each_keep_their_place(phone):
    here, there = "#section-rmsnorm .takeaway", "#figure-recall .finding"
    read_at(phone, here)
    follow(phone, "#other-page", "evidence.zh.html")
    read_at(phone, there)
    follow(phone, "#other-page", "index.zh.html")
    wait_until_at(phone, here)
    follow(phone, "#other-page", "evidence.zh.html")
    wait_until_at(phone, there)
    phone.go_back()
    wait_until_at(phone, here)


def test_a_figures_method_leads_back_to_where_the_reader_was(phone):
    method = "#figure-forest a[href*='evidence.']"
    read_at(phone, method, 500)
    follow(phone, method, "evidence.zh.html")
    wait_until_at(phone, "#figure-forest", 56)
    follow(phone, "#other-page", "index.zh.html")
    wait_until_at(phone, method, 500)


def test_a_figures_method_opens_on_arrival(phone):
    method = "#figure-position_shift a[href*='evidence.']"
    read_at(phone, method)
    follow(phone, method, "evidence.zh.html")
    phone.wait_for_selector("#figure-position_shift table", state="visible")


@pytest.mark.parametrize("way", ["reload", "back"])
def test_back_and_reload_keep_the_place_and_the_open_answers(phone, way):
    phone.evaluate("location.hash = 'term-3'")  # an address with a target that the reader has long left
    phone.wait_for_selector(".definition:target")
    for summary in phone.locator(".answer summary").all():
        summary.click()
    here = "#section-gpu .takeaway"
    read_at(phone, here)
    if way == "reload":
        phone.reload()
    else:
        follow(phone, "#other-page", "evidence.zh.html")
        phone.go_back()
    wait_until_at(phone, here)
    assert phone.locator(".answer:not([open])").count() == 0


def test_an_opened_answer_stays_open_by_way_of_another_page_and_in_the_other_language(phone):
    def open_answers():
        return phone.eval_on_selector_all(".answer[open]", "boxes => boxes.map(box => box.closest('section').id)")

    read_at(phone, "#section-rope .answer")
    tap(phone, "#section-rope .answer summary")
    phone.wait_for_url(re.compile("index-open="))
    follow(phone, "#other-page", "evidence.zh.html")
    follow(phone, "#other-page", "index.zh.html")
    wait_until_at(phone, "#section-rope .answer")
    assert open_answers() == ["section-rope"]
    follow(phone, "a[data-follows=place]", "index.html")
    assert open_answers() == ["section-rope"]


def test_back_after_the_contents_leads_to_where_the_reader_was(phone):
    here = "#section-gqa .takeaway"
    read_at(phone, here)
    tap(phone, "#contents summary")
    tap(phone, "#contents a[href='#section-swiglu']")
    wait_until_at(phone, "#section-swiglu", 56)
    phone.go_back()
    wait_until_at(phone, here)


def test_the_other_language_opens_at_the_same_paragraph_and_remembers_the_evidence(phone):
    here, there = "#widget-gate .slider", "#claim-gqa_saves"
    follow(phone, "#other-page", "evidence.zh.html")
    read_at(phone, there, 200)
    follow(phone, "#other-page", "index.zh.html")
    read_at(phone, here)
    follow(phone, "a[data-follows=place]", "index.html")
    wait_until_at(phone, here, within=4 * LINE)
    follow(phone, "#other-page", "evidence.html")
    wait_until_at(phone, there, 200, within=4 * LINE)


def test_the_source_notes_lead_back_in_the_readers_language(phone):
    link = "#section-rope a[href*='walkthrough.']"
    read_at(phone, link)
    follow(phone, link, "walkthrough.zh.html")
    wait_until_at(phone, "#section-rope", 56)
    follow(phone, "a[data-follows=place]", "walkthrough.html")
    wait_until_at(phone, "#section-rope", 56, within=4 * LINE)
    follow(phone, "#other-page", "index.html")
    wait_until_at(phone, link, within=8 * LINE)


@pytest.mark.parametrize("target", ["claims-errata", "section-claims"])
def test_the_errata_and_the_verdicts_are_one_link_from_the_first_screen(phone, target):
    follow(phone, f"#section-opening a[href$='#{target}']", "evidence.zh.html")
    wait_until_at(phone, f"#{target}", 56)


def test_the_calculator_and_its_address_agree_after_back(phone):
    def settings():
        return phone.input_value("#calculator [name=card]"), parse_qs(urlparse(phone.url).query)["card"][0]

    phone.select_option("#calculator [name=card]", "RTX 4090")
    phone.evaluate("location.hash = 'section-rope'")
    phone.select_option("#calculator [name=card]", "H20")
    chosen = settings()
    assert chosen[1].startswith("H20")
    phone.go_back()
    phone.wait_for_url(re.compile("card=H20[^#]*$"))
    assert settings() == chosen
    phone.reload()
    assert settings() == chosen
    follow(phone, "a[data-follows=place]", "index.html")
    assert settings() == chosen
