"""Reading and driving a report that is open in the browser of `views/conftest.py`."""

import base64
import json
import re
import zlib


def saved(record, folder):
    record.save(folder / "report.html")
    return folder / "report.html"


def texts(page, selector):
    return [each.strip() for each in page.locator(selector).all_text_contents()]


def marked(page, pane, how="linked"):
    return texts(page, f"#pane-{pane} .{how} code")


def names_in(rows):
    return [row.partition(":")[0] for row in rows]


def click_row(page, pane, text):
    page.locator(f"#pane-{pane} .row", has_text=text).first.click()


def press(page, keys):
    for key in keys.split():
        page.keyboard.press(key)
    return page.locator("#narration code").first.text_content() if "stepper" in tab_of(page) else ""


def tab_of(page):
    return page.locator("main:not([hidden])").get_attribute("id")


def data_in(path):
    page = path.read_text(encoding="utf-8")
    data = json.loads(re.search(r'id="data">(.*?)</script>', page)[1])
    return data | json.loads(zlib.decompress(base64.b64decode(data["bulk"])))


def focused(page):
    """The id of the nearest element around the focus that has one."""
    return page.evaluate("document.activeElement.closest('[id]')?.id")


def is_in_sight(page, selector):
    """Whether a click on the first line of the element would reach it."""
    return page.locator(selector).first.evaluate(
        """(it) => { const { x, y, width } = it.getBoundingClientRect();
                     return it.contains(document.elementFromPoint(x + width / 2, y + 8)); }"""
    )
