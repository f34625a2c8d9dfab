"""Render a report in Chromium and measure its layout."""

import html
import json
import re
from urllib.parse import unquote

from tests.acceptance.test_cluster import render_page

# The report's content security policy forbids scripts, so an enclosing page measures it.
_MEASUREMENT_SCRIPT = """
const report = this.contentDocument, all = (root, selector) => [...root.querySelectorAll(selector)];
const page = {
  header: report.querySelector('header').innerText,
  tags: all(report, '*').map(node => node.localName),
  attributes: all(report, '*').flatMap(node => node.getAttributeNames()),
  overflows: report.documentElement.scrollWidth > report.documentElement.clientWidth,
  sections: Object.fromEntries(all(report, 'section').map(section => [section.querySelector('h2').innerText, {
    text: section.innerText,
    rows: all(section, 'tr').map(row => [...row.cells].map(cell => cell.innerText)),
    marks: all(section, 'svg rect:not(.grid), svg circle, svg polyline').map(mark => (
      {tag: mark.localName, title: mark.textContent, ...mark.getBoundingClientRect().toJSON()}
    )),
  }])),
};
document.body.textContent = 'page:' + encodeURIComponent(JSON.stringify(page));
"""


def render_report(report, directory, width=1200):
    """Return the sections by title, and the header under "". Assert that user text added no markup."""
    frame = directory / "frame.html"
    attributes = f'width={width} height=900 srcdoc="{html.escape(report)}" onload="{html.escape(_MEASUREMENT_SCRIPT)}"'
    frame.write_text(f"<!doctype html><meta charset=utf-8><iframe {attributes}></iframe>", encoding="utf-8")
    page = json.loads(
        unquote(re.search(r"<body>page:([^<\s]+)", render_page(frame.as_uri(), directory / "profile"))[1])
    )
    assert not {"script", "img", "a", "b", "link"} & set(page["tags"])
    assert not [name for name in page["attributes"] if name.startswith("on") or name in ("src", "href")]
    assert not page["overflows"]
    return page["sections"] | {"": page["header"]}
