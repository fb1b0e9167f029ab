"""The pages, mostly in Chromium. The moving pictures and the calculator have test files of their own."""

import re
from pathlib import Path

import pytest
from lxml import html

from experiments.harness import results
from experiments.mistakes.columns import EXERCISE_OF
from experiments.render.words import number
from tests.experiments.lesson.conftest import opened
from tests.support import HOSTILE, ROOT

PHONE, DESKTOP = 390, 1280
WHITE = "rgb(255, 255, 255)"
REFERENCE = ROOT / "reports" / "cpu"
PAGES = ["index.html", "index.zh.html", "evidence.html", "evidence.zh.html", "walkthrough.html", "walkthrough.zh.html"]


@pytest.fixture(params=["default", "reference"])
def either(request, folder):
    return folder if request.param == "default" else REFERENCE


def colour(page, selector, part):
    return page.eval_on_selector(selector, f"element => getComputedStyle(element).{part}")


def dead_links(folder):
    files = {path.name: path.read_text("utf-8") for path in [*folder.glob("*.html"), *folder.glob("*.md")]}
    anchors = {name: {"", *re.findall(r'\bid="([\w-]+)"', text)} for name, text in files.items()}
    dead = []
    for name, text in files.items():
        links = re.findall(r'<a [^>]*href="([^"]*)"' if name.endswith("html") else r"(?<!\\)\]\((\S+?)\)", text)
        for link in (link for link in links if not link.startswith(("https:", "data:"))):
            file, _, anchor = link.partition("#")
            if not (folder / (file or name)).is_file() or anchor not in anchors.get(file or name, {""}):
                dead.append((name, link))
    return dead


def test_every_link_has_its_target_and_both_languages_have_the_same_places(either):
    assert dead_links(either) == []
    for name in ("index", "evidence", "walkthrough"):
        pages = (html.fromstring((either / f"{name}{suffix}.html").read_bytes()) for suffix in ("", ".zh"))
        english, chinese = (page.xpath("//main//*[not(ancestor-or-self::svg)]/@id") for page in pages)
        assert english == chinese and len(english) == len(set(english))


@pytest.mark.parametrize("suffix", ["", ".zh"])
def test_the_lesson_is_short(either, suffix):
    assert 20 <= (either / f"index{suffix}.md").read_text("utf-8").count("![") <= 36
    page = html.fromstring((either / f"index{suffix}.html").read_text("utf-8"))
    chapters = page.xpath("//section[h2/small]")
    minutes = [int(re.search(r"\d+", chapter.findtext("h2/small"))[0]) for chapter in chapters]
    total = int(
        re.search(r"(\d+) (minutes|分钟)", page.xpath("string(//*[@id='section-opening']/*[@class='basis'])"))[1]
    )
    assert len(chapters) == 9 and sum(minutes) < total <= 40
    assert all(len(chapter.xpath(".//picture")) <= 2 and chapter.xpath(".//article") for chapter in chapters)


@pytest.mark.parametrize("width", [PHONE, DESKTOP])
@pytest.mark.parametrize("name", PAGES)
def test_a_page_opens_alone_with_no_error_and_fits_the_screen(browser, either, name, width):
    page, faults = opened(browser, either / name, width)
    assert not faults and page.evaluate("document.documentElement.scrollWidth") <= width
    assert all(page.eval_on_selector_all("img", "images => images.map(image => image.naturalWidth)"))
    if name.startswith("evidence") and either != REFERENCE:
        assert HOSTILE in page.text_content("#figure-parameters") and not page.locator("b").count()
    page.close()


@pytest.mark.parametrize("name", PAGES[:2])
def test_a_phones_first_screen_has_the_key_points_the_machine_and_the_ways_on(browser, either, name):
    page, _ = opened(browser, either / name, PHONE)
    device = results.load_meta(either, "latency")["machine"]["device"].removeprefix("CPU ")
    assert page.locator("#section-opening .key li").count() == 3
    for selector in (
        "#section-opening .key li >> nth=-1",
        f"#section-opening >> text={device}",
        "#section-opening code:has-text('report')",
        "#section-opening a[href='#section-calculator']",
        "#section-opening a[href*='evidence.'] >> nth=-1",
        "#other-page",
        "a[data-follows=place]",
        "#theme",
    ):
        box = page.locator(selector).bounding_box()
        assert box["y"] + box["height"] < 800, selector


def test_on_a_phone_the_comparison_shows_every_column(browser):
    page, _ = opened(browser, REFERENCE / "index.zh.html", PHONE)
    table = page.locator("#section-skeleton .scroll")
    assert table.locator("th").count() == 6 and table.evaluate("box => box.scrollWidth <= box.clientWidth")


def test_a_switch_shows_each_recorded_mistake(browser, folder):
    page, _ = opened(browser, folder / "index.zh.html", PHONE, has_touch=True)
    rows = results.load(REFERENCE, "mistakes").rows.set_index("mistake")
    for name, exercise in EXERCISE_OF.items():
        for row in (rows.loc["none"], rows.loc[name]):
            assert page.text_content(f"#mistake-{name} mark:visible") == row["text"].replace("\n", "↵")
            assert page.inner_text(f"#mistake-{name} strong:visible") == number(row["perplexity"])
            page.tap(f"#mistake-{name} label")
        assert page.locator(f"#mistake-{name} a[href$='#exercise-{exercise}']").count() == 1


def test_an_answer_is_hidden_until_it_is_asked_for_and_is_printed(browser, folder):
    page, faults = opened(browser, folder / "index.zh.html")
    answers = page.locator(".answer p")
    assert answers.count() == 5 and not any(answer.is_visible() for answer in answers.all())
    page.locator(".answer summary").first.press("Enter")
    assert [answer.is_visible() for answer in answers.all()] == [True] + [False] * 4
    page.evaluate("dispatchEvent(new Event('beforeprint'))")
    page.emulate_media(media="print")
    assert all(answer.is_visible() for answer in answers.all()) and not faults
    assert page.locator(".answer strong.on-paper:visible").count() == 5
    assert colour(page, ".key", "breakInside") == "avoid"
    assert "拖动" not in page.inner_text("#widget-gate")


def test_the_table_of_runs_fits_a_printed_page(browser):
    page, _ = opened(browser, REFERENCE / "evidence.html", 700)  # A4 without its margins
    page.emulate_media(media="print")
    box = page.locator("#section-runs table").bounding_box()
    assert box["x"] + box["width"] <= 700
    assert float(colour(page, "#section-runs td", "fontSize").removesuffix("px")) >= 12  # 9 points


def test_the_theme_follows_the_system_and_the_button_on_every_page_but_print_is_light(browser, folder):
    page, _ = opened(browser, folder / "index.html", color_scheme="dark")
    assert colour(page, "body", "backgroundColor") != WHITE
    page.emulate_media(media="print")
    assert colour(page, "body", "backgroundColor") == WHITE
    page.emulate_media(media="screen")
    page.click("#theme")
    assert colour(page, "body", "backgroundColor") == WHITE
    page.click("#other-page")
    page.wait_for_url(re.compile(r"evidence\.html\?theme=light"))
    assert colour(page, "body", "backgroundColor") == WHITE


def test_a_served_report_remembers_the_theme_without_a_link(browser, folder):
    """Browsers promise a site one storage for all its pages. For local files they promise nothing."""
    page = browser.new_page(color_scheme="dark")
    page.route("**/*.html", lambda route: route.fulfill(path=folder / route.request.url.rpartition("/")[2]))
    page.goto("http://localhost/index.html")
    assert colour(page, "body", "backgroundColor") != WHITE
    page.click("#theme")
    page.goto("http://localhost/evidence.zh.html")
    assert colour(page, "body", "backgroundColor") == WHITE


def test_a_figure_and_its_data_can_be_saved(browser, folder):
    page, _ = opened(browser, folder / "evidence.zh.html")
    page.click("#figure-kv_context summary")
    for name in ("kv_context.zh.svg", "kv_context.csv"):
        with page.expect_download() as saved:
            page.click(f"a[download='{name}']")
        expected = (folder / "figures" / name).read_text("utf-8")
        assert Path(saved.value.path()).read_text("utf-8") == expected
