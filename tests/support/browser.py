"""Parse HTML pages, optionally after headless Chromium has loaded them."""

import os
from html.parser import HTMLParser

from support.helpers import run_command

MARKUP_NAME = '<img src=x onerror=alert(1)> "$\\frac{$ [red]'
COUNT_IMAGES_SCRIPT = (
    "<script>onload = () => document.title = [...document.images].filter(i => i.naturalWidth).length</script>"
)
CHROMIUM_FLAGS = [
    "--disable-gpu",
    "--disable-quic",
    "--no-first-run",
    "--disable-background-networking",
    "--disable-component-update",
    "--disable-sync",
]


class HtmlPage(HTMLParser):
    def __init__(self, text):
        super().__init__()
        self.tags, self.text = [], ""
        self.feed(text)
        self.images = [attributes for tag, attributes in self.tags if tag == "img"]

    def handle_starttag(self, tag, attributes):
        self.tags.append((tag, dict(attributes)))

    def handle_data(self, data):
        self.text += data


def load_in_browser(path):
    """Return the DOM after loading, and assert that every image is embedded in the page and decodes."""
    path = path.resolve()
    path.write_text(path.read_text() + COUNT_IMAGES_SCRIPT)
    options = [*CHROMIUM_FLAGS, f"--user-data-dir={path.parent / 'profile'}", *["--no-sandbox"] * (os.geteuid() == 0)]
    dom = run_command(["chromium", "--headless", *options, "--dump-dom", path.as_uri()], check=True).stdout
    page = HtmlPage(dom)
    assert f"<title>{len(page.images)}</title>" in dom
    assert all(image["src"].startswith("data:") and "onerror" not in image for image in page.images)
    return page
