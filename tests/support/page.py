"""Helpers that drive the page in a browser. Screenshots are written to build/screenshots."""

import base64
import os
import re
from pathlib import Path

import pytest
from playwright.sync_api import expect

from tests.support.browser import CHROMIUM_PATH
from tests.support.images import decode_image, make_encoded_image

requires_chromium = pytest.mark.skipif(
    CHROMIUM_PATH is None and not os.environ.get("CI"), reason="Chromium is not installed: run .ci/install-browser"
)
expect.set_options(timeout=60_000)

IMAGE_WIDTH, IMAGE_HEIGHT = 640, 480
IMAGE = make_encoded_image(0, (IMAGE_WIDTH, IMAGE_HEIGHT))
SCREENSHOT_DIRECTORY = Path(__file__).parents[2] / "build" / "screenshots"


def wait_until_idle(page):
    """Wait until the page has no request in flight."""
    expect(page.locator("body")).to_have_attribute("aria-busy", "false")


def upload_image(page, image=IMAGE, filename="a.png"):
    """Upload the encoded `image`, wait until it is displayed, and return `page`."""
    page.set_input_files("#file-input", {"name": filename, "mimeType": "application/octet-stream", "buffer": image})
    expect(page.locator("#filename")).to_have_text(filename)
    wait_until_idle(page)
    return page


def get_displayed_image(page):
    """Return the decoded image in the viewport, once the page is idle."""
    wait_until_idle(page)
    return decode_image(base64.b64decode(page.get_attribute("#image", "src").partition(",")[2]))


def fetch_overlay(service, **query):
    """Return the decoded overlay of `IMAGE` for `query`, with the parameters that the page adds to each request."""
    return decode_image(
        service.detect(IMAGE, {"Accept": "image/jpeg"}, threshold=0, overlay_size=1600, legend=False, **query).content
    )


def compute_click_position(page, x, y):
    """Return the position of pixel (`x`, `y`) of `IMAGE` in the unzoomed `#viewport` element, in CSS pixels."""
    bounds = page.locator("#viewport").bounding_box()
    return {"x": x / IMAGE_WIDTH * bounds["width"], "y": y / IMAGE_HEIGHT * bounds["height"]}


def get_traced_pixel(page):
    """Return the selected pixel as [x, y], from the page's curl command."""
    wait_until_idle(page)
    match = re.search(r"pixel=(\d+),(\d+)", page.inner_text("#curl-command"))
    return [int(coordinate) for coordinate in match.groups()]
