"""The page in a real browser."""

import shutil

import pytest

from corpus import export
from corpus.store import read_entry
from fuzz.campaign.folder import Folder
from fuzz.report import render
from tests.report.conftest import HOSTILE

playwright = pytest.importorskip("playwright.sync_api")
CHROMIUM = next(filter(None, map(shutil.which, ["chromium", "chromium-browser", "google-chrome"])), None)
pytestmark = pytest.mark.skipif(CHROMIUM is None, reason="needs Chromium")
OFFLINE = [
    "--host-resolver-rules=MAP * ~NOTFOUND",
    "--disable-background-networking",
    "--disable-quic",
    "--disable-gpu",
]


@pytest.fixture(scope="module")
def browser():
    with playwright.sync_playwright() as driver:
        yield driver.chromium.launch(executable_path=CHROMIUM, args=OFFLINE)


@pytest.fixture
def visit(browser, hostile_campaign):
    """Opens the page from disk. It must ask for nothing else, and log no error."""
    path = hostile_campaign / "report.html"
    path.write_text(render(hostile_campaign), encoding="utf-8")
    contexts, events = [], []

    def opened(**options):
        contexts.append(browser.new_context(permissions=["clipboard-read", "clipboard-write"], **options))
        page = contexts[-1].new_page()
        page.on("request", lambda request: request.url == path.as_uri() or events.append(request.url))
        page.on("console", lambda message: events.append(message.text))
        page.on("pageerror", lambda error: events.append(error.message))
        page.goto(path.as_uri())
        return page

    yield opened
    for context in contexts:
        context.close()
    assert events == []


def test_hostile_text_stays_text(visit):
    page = visit(bypass_csp=True)  # or the page's policy would hide a lapse in escaping
    assert page.evaluate("window.owned") is None
    assert page.locator("script").count() == 1 and page.locator("img, [onclick], .injected").count() == 0
    assert page.locator(".failure code").all_text_contents() == [f"\nfirst line\n{HOSTILE}"] * 3
    assert page.locator(".title code").all_text_contents() == [HOSTILE] * 3
    assert page.locator(".finding").last.get_attribute("data-kind") == HOSTILE and HOSTILE in page.title()


def test_a_reader_filters_follows_a_link_and_copies_a_script(visit, hostile_campaign):
    page = visit()
    shown = page.locator(".finding:visible .kind")
    assert shown.all_text_contents() == ["internal-assert", "wrong-result", HOSTILE]
    page.get_by_role("searchbox").fill("EXP")
    assert shown.all_text_contents() == ["wrong-result"]

    assert not page.locator("#finding-1 .graph").is_visible()
    page.locator("#finding-2 summary").click()
    page.get_by_role("link", name="finding 1", exact=True).click()
    assert page.locator("#finding-1 .graph text").all_text_contents()[-3:] == ["neg", "T1: Float[4]", "output"]
    page.locator("#finding-1 .script").get_by_role("button").click()
    page.get_by_text("Copied").wait_for()
    entry = read_entry(hostile_campaign / Folder(hostile_campaign).read_ledger().findings[0].entry)
    assert page.evaluate("navigator.clipboard.readText()") == export.as_script(entry)

    page.get_by_role("searchbox").fill("")
    page.get_by_role("button", name="internal-assert").click()
    assert shown.all_text_contents() == ["internal-assert"]


def brightness(page, color):
    value = page.evaluate("(name) => getComputedStyle(document.body)[name]", color)
    return sum(map(int, value.removeprefix("rgb(").removesuffix(")").split(","))) / 765


@pytest.mark.parametrize(("scheme", "width"), [("light", 1280), ("dark", 390)])
def test_it_fits_the_window_and_follows_the_color_scheme(visit, scheme, width):
    page = visit(color_scheme=scheme, viewport={"width": width, "height": 800})
    page.get_by_role("button", name="Expand all").click()
    assert page.evaluate("document.documentElement.scrollWidth") <= width
    contrast = brightness(page, "backgroundColor") - brightness(page, "color")
    assert contrast > 0.7 if scheme == "light" else contrast < -0.7
    spills = (
        "(all) => all.filter((text) => text.getBBox().width > text.parentNode.querySelector('rect').getBBox().width)"
    )
    assert page.locator(".graph text").evaluate_all(spills) == []
