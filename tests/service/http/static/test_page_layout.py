"""The page's layout at phone and desktop sizes."""

import itertools
import re

import pytest
from playwright.sync_api import expect

from tests.support.images import make_encoded_image
from tests.support.page import IMAGE, requires_chromium, upload_image, wait_until_idle
from tests.support.rectangles import compute_intersection_size

pytestmark = requires_chromium


def get_rectangles(page, selector):
    """Return the rectangle of each visible match of `selector`, by its rank."""
    return dict(
        page.locator(f"{selector}:visible").evaluate_all("""elements => elements.map(element => {
            const {left, top, right, bottom} = element.getBoundingClientRect();
            return [Number(element.dataset.rank), [left, top, right, bottom]];
        })""")
    )


@pytest.mark.parametrize(("width", "height"), [(320, 568), (667, 340)])
def test_page_keeps_image_and_error_visible_while_controls_are_used(open_page, service, width, height):
    page = open_page(service.url, viewport={"width": width, "height": height}, is_mobile=True, has_touch=True)
    upload_image(page, make_encoded_image(0, (300, 400))).get_by_role("radio", name="Points").tap()
    wait_until_idle(page)
    page.context.set_offline(True)
    for selector in ("[name=depth][value='3']", "#zoom", "#save-button"):
        page.tap(selector)
        expect(page.get_by_role("alert")).to_be_in_viewport(ratio=1)
        expect(page.locator("#image")).to_be_in_viewport(ratio=0.99)
        expect(page.locator(selector)).to_be_in_viewport()
        assert page.locator("#image").bounding_box()["height"] >= height / 3
    assert page.evaluate("document.documentElement.scrollWidth") == width


def test_box_labels_do_not_overlap_at_any_window_size(open_page, service):
    page = open_page(service.url, viewport={"width": 1366, "height": 800})
    # The tiny detector has 6 boxes, so the response is replaced by a dense row of boxes at the top right.
    detections = [
        {"label": "traffic light", "label_id": 0, "score": 0.9, "box": [620 - 9 * rank, 0, 640 - 9 * rank, 60]}
        for rank in range(40)
    ]
    body = service.detect(IMAGE, view="photo").json()
    body["results"][0]["detections"] = detections
    page.route(re.compile("/v1/detect"), lambda route: route.fulfill(json=body))
    upload_image(page)
    for width, height in ((1366, 800), (360, 640)):
        page.set_viewport_size({"width": width, "height": height})
        page.evaluate("new Promise(resolve => requestAnimationFrame(() => requestAnimationFrame(resolve)))")
        labels, boxes = get_rectangles(page, ".box-label"), get_rectangles(page, ".box")
        assert len(boxes) == 40 and labels.keys() >= {0, 1, 2}
        assert all(min(compute_intersection_size(*pair)) <= 0.01 for pair in itertools.combinations(labels.values(), 2))
        assert all(min(compute_intersection_size(label, boxes[rank])) >= -1 for rank, label in labels.items())
        for rank in labels:
            expect(page.locator(f".box-label[data-rank='{rank}']")).to_be_in_viewport(ratio=0.99)

    omitted_rank = min(boxes.keys() - labels.keys())
    page.locator("#detections button").nth(omitted_rank).focus()
    expect(page.locator(f".box-label[data-rank='{omitted_rank}']")).to_be_visible()
