"""The plan's page in a real browser."""

import random
import shutil
from contextlib import redirect_stdout

import pytest

from shardwright.launch import plan as plan_command

playwright = pytest.importorskip("playwright.sync_api")
pytestmark = pytest.mark.skipif(not shutil.which("chromium"), reason="needs chromium on the PATH")

HOSTILE = "<img src=x onerror=alert(1)>"


@pytest.fixture(scope="module")
def browser():
    with playwright.sync_playwright() as driver:
        yield driver.chromium.launch(executable_path=shutil.which("chromium"))


def open_plan(browser, folder, tables, ranks):
    """The page, and a list of what it has fetched, alerted or logged."""
    rng = random.Random(0)
    names = [HOSTILE, *(f"table_{number}" for number in range(1, tables))]
    lines = (f"{name},{10 ** rng.randint(2, 7)},{rng.choice([16, 128])}\n" for name in names)
    (folder / "tables.csv").write_text("name,rows,dim\n" + "".join(lines))
    job = [f"planner.tables={folder}/tables.csv", "cluster.hardware=h100_80gb", "output=html"]
    with (folder / "plan.html").open("w") as file, redirect_stdout(file):
        plan_command.main([*job, f"cluster.world_size={ranks}"])
    page = browser.new_page(viewport={"width": 1280, "height": 720}, offline=True)
    events = []
    for event in ("request", "dialog", "console", "pageerror"):
        page.on(event, lambda seen: events.append(seen))
    page.goto((folder / "plan.html").as_uri())
    return page, events


def column(page, number):
    return page.locator(f"#tables tbody td:nth-child({number})").all_inner_texts()


def test_it_opens_with_the_verdict_and_sorts_and_filters(browser, tmp_path):
    page, events = open_plan(browser, tmp_path, tables=300, ranks=64)
    verdict = page.locator(".verdict")
    assert verdict.bounding_box()["y"] + verdict.bounding_box()["height"] < 720
    for words in ("It fits 64 ranks on 8 hosts", "predicted headroom", "predicted step", "limit"):
        assert words in verdict.inner_text()
    assert page.evaluate("document.documentElement.scrollWidth") <= 1280

    host = page.locator("details", has_text="Host 7, ranks 56-63").last
    assert not host.locator("table").is_visible()
    host.locator("summary").click()
    assert host.locator("tbody td:first-child").all_inner_texts() == list(map(str, range(56, 64)))

    for is_descending in (True, False):
        page.get_by_role("button", name="rows").click()
        rows = [int(text.replace(",", "")) for text in column(page, 3)]
        assert len(rows) == 300 and rows == sorted(rows, reverse=is_descending)
    page.get_by_label("Name or sharding").fill("TABLE_29")
    assert sorted(column(page, 1)) == ["table_29", *(f"table_29{n}" for n in range(10))]
    page.get_by_label("Name or sharding").fill("onerror")
    assert column(page, 1) == [HOSTILE]
    page.get_by_label("Name or sharding").fill("table_wise")
    page.get_by_label("On rank").fill("5")
    assert set(column(page, 6)) == {"5"}
    assert [event.url for event in events] == [page.url]


def test_thousands_of_tables_keep_the_document_small(browser, tmp_path):
    page, events = open_plan(browser, tmp_path, tables=4000, ranks=512)
    assert page.locator("#count").inner_text() == "300 of 4,000 tables"
    assert page.locator("*").count() < 30_000
    page.get_by_label("Name or sharding").fill("table_3999")
    assert column(page, 1) == ["table_3999"]
    page.get_by_label("Name or sharding").fill("")
    page.get_by_role("button", name="Show all").click()
    assert page.locator("#tables tbody tr").count() == 4000
    assert len(events) == 1
