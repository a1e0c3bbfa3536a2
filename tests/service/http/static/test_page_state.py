"""The page's controls, image and explanations agree, including during and after failed requests."""

import re

from playwright.sync_api import expect

from tests.support.images import compute_mean_error, make_encoded_image
from tests.support.page import (
    IMAGE,
    fetch_overlay,
    get_displayed_image,
    get_traced_pixel,
    requires_chromium,
    upload_image,
    wait_until_idle,
)

pytestmark = requires_chromium

DETECT_URL = re.compile("/v1/detect")


def select_option(page, name):
    page.get_by_role("radio", name=name).click()
    wait_until_idle(page)


def list_enabled_values(page, name):
    return page.locator(f"[name={name}]:enabled").evaluate_all("inputs => inputs.map(input => input.value)")


def capture_state(page):
    """Return the displayed image, each control's state, and all the text that describes the image."""
    wait_until_idle(page)
    controls = page.locator("main :is(input, select, button)").evaluate_all(
        "controls => controls.map(control => [control.value, control.checked, control.disabled, control.ariaPressed])"
    )
    return page.get_attribute("#image", "src"), controls, page.inner_text("#panels")


def test_page_explains_markers_and_controls(open_page, service):
    page = open_page(service.url)
    expect(page.locator("#drop-zone")).not_to_contain_text("looked")
    select_option(upload_image(page), "Sampling")
    expect(page.locator("#caption")).to_contain_text("These offsets do not detect objects")
    expect(page.locator("#notes")).to_contain_text("Bins can lie outside the box. They cover 1.5 times")
    for entry_id, text in {"unit": "One cell", "weight": "multiplies", "dot_size": "earlier layer"}.items():
        expect(page.locator(f"#legend [data-id={entry_id}] dd")).to_contain_text(text)
    expect(page.get_by_role("radiogroup", name="Depth")).to_have_accessible_description(re.compile("How many layers"))
    expect(page.get_by_label("Layer", exact=True)).to_have_accessible_description(re.compile("deformable convolution"))


def test_html_legend_matches_overlay_and_is_legible_on_phone(open_page, service):
    page = upload_image(open_page(service.url, viewport={"width": 360, "height": 640}, is_mobile=True))
    for view in ("sampling", "bins", "pyramid", "dilation"):
        select_option(page, view)
        entries = service.detect_one(IMAGE, view=view, legend=False, overlay_size=64)["overlay_legend"]
        rows = page.locator("#legend > :not([data-id=dot_size])").all()
        for row, entry in zip(rows, entries, strict=True):
            assert row.locator("dt").text_content() == entry["label"] + "".join(entry.get("limits", []))
            assert ",".join(entry["colors"]) in row.locator(".swatch").get_attribute("style")
            assert entry["id"] == "pyramid_level" or row.locator("dd").inner_text()
        font_sizes = page.locator("#legend :is(dt, dd)").evaluate_all(
            "elements => elements.map(element => parseFloat(getComputedStyle(element).fontSize))"
        )
        assert min(font_sizes) >= 13


def test_page_disables_controls_without_effect(open_page, service):
    page = upload_image(open_page(service.url))
    expected_by_view = {
        "Boxes": set(),
        "Bins": {"zoom"},
        "Pyramid": {"zoom"},
        "Dilation": {"layer"},
        "Sampling": {"depth", "layer", "zoom"},
        "Points": {"depth", "layer", "zoom"},
    }
    for view, expected in expected_by_view.items():
        select_option(page, view)
        assert {name for name in ("depth", "layer", "zoom") if list_enabled_values(page, name)} == expected, view
    assert list_enabled_values(page, "depth") == ["1", "2", "3"]
    page.select_option("#layer", "neck.blocks.0")
    wait_until_idle(page)
    assert list_enabled_values(page, "depth") == ["1"]
    expect(page.get_by_role("radio", name="1")).to_be_checked()


def test_page_completes_upload_despite_concurrent_clicks(open_page, service):
    page, pending_uploads = upload_image(open_page(service.url)), []
    page.route(re.compile("view=photo"), lambda route: pending_uploads.append(route))
    with page.expect_request(DETECT_URL):
        page.set_input_files(
            "#file-input", {"name": "b.png", "mimeType": "image/png", "buffer": make_encoded_image(1, (90, 120))}
        )
    page.click("#viewport")
    page.get_by_role("radio", name="Bins").click()
    expect(page.locator("#legend")).to_contain_text("shifted bins")
    with page.expect_download():
        page.get_by_role("button", name="Save image").click()
    expect(page.locator("#upload-status")).to_contain_text("b.png")

    pending_uploads.pop().continue_()
    expect(page.locator("#filename")).to_have_text("b.png")
    assert get_displayed_image(page).size == (1200, 1600)
    expect(page.get_by_role("radio", name="Boxes")).to_be_checked()
    expect(page.locator("#upload-status")).to_be_empty()


def test_page_does_not_draw_detection_below_threshold(open_page, service):
    page = upload_image(open_page(service.url))
    plain_image = get_displayed_image(page)
    select_option(page, "Sampling")
    request_count = len(page.post_urls)
    page.get_by_label("Threshold").fill("1")
    expect(page.locator("#detection-count")).to_have_text("0 detections")
    expect(page.locator("#no-detections-help")).to_be_visible()
    assert (compute_mean_error(get_displayed_image(page), plain_image), len(page.post_urls)) == (0, request_count)
    assert list_enabled_values(page, "view") == ["boxes", "points", "dilation"]
    assert list_enabled_values(page, "target") == []

    select_option(page, "Points")
    assert get_traced_pixel(page) == [320, 240]
    assert compute_mean_error(get_displayed_image(page), fetch_overlay(service, view="points", pixel="320,240")) < 0.05


def test_page_restores_controls_after_failed_request(open_page, service):
    page = upload_image(open_page(service.url))
    select_option(page, "Sampling")
    expected_state = capture_state(page)

    def assert_failure(expected_message):
        assert capture_state(page) == expected_state
        expect(page.get_by_role("alert")).to_contain_text(expected_message)

    page.route(DETECT_URL, lambda route: route.fulfill(status=502))
    for selector in ("[value=bins]", "[name=depth][value='3']", "#zoom", "#detections li:nth-child(2) button"):
        page.click(selector)
        assert_failure("the service responded with status 502")
    page.route(DETECT_URL, lambda route: route.abort())
    page.select_option("#layer", "neck.blocks.0")
    assert_failure("the service is running, but the connection closed")
    page.context.set_offline(True)
    page.set_input_files("#file-input", {"name": "b.png", "mimeType": "image/png", "buffer": make_encoded_image(1)})
    assert_failure("Could not open b.png: the service did not respond")


def test_page_keeps_image_after_file_is_moved(open_page, service, tmp_path):
    (path := tmp_path / "a.png").write_bytes(IMAGE)
    page = open_page(service.url)
    page.set_input_files("#file-input", path)
    expect(page.locator("#filename")).to_have_text("a.png")
    path.rename(tmp_path / "moved.png")
    select_option(page, "Bins")
    assert page.inner_text("#error-message") == ""
    assert compute_mean_error(get_displayed_image(page), fetch_overlay(service, view="bins")) < 0.05


def test_page_reports_deleted_file_as_unreadable(open_page, service, tmp_path):
    (path := tmp_path / "a.png").write_bytes(IMAGE)
    page = open_page(service.url)
    # A separate input provides the File, so that the test can delete it before the page receives it.
    page.evaluate("document.body.append(Object.assign(document.createElement('input'), {type: 'file', id: 'source'}))")
    page.set_input_files("#source", path)
    path.unlink()
    page.evaluate("""() => {
        const dataTransfer = new DataTransfer();
        dataTransfer.items.add(document.getElementById("source").files[0]);
        document.dispatchEvent(new DragEvent("drop", {dataTransfer}));
    }""")
    expect(page.get_by_role("alert")).to_contain_text("Could not open a.png: the browser cannot read it")
    assert page.post_urls == []
