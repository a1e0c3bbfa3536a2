"""The page and /docs, in a real browser."""

import subprocess
import threading
from http.server import BaseHTTPRequestHandler, HTTPServer
from pathlib import Path

import pytest
from msgspec.structs import replace
from playwright.sync_api import expect

from deformserve.export.build import build_bundle
from tests.support.bundles import copy_with_labels
from tests.support.images import compute_mean_error, encode_image, make_image
from tests.support.page import (
    IMAGE,
    SCREENSHOT_DIRECTORY,
    compute_click_position,
    fetch_overlay,
    get_displayed_image,
    get_traced_pixel,
    requires_chromium,
    upload_image,
    wait_until_idle,
)
from tests.support.server import start_server
from tests.support.tiny import FAMILIES, build_tiny_detector
from tests.support.zoo import load_case

pytestmark = requires_chromium

SPECIAL_CHARACTER_FILENAME = "-<img src=x onerror=alert(1)> it's $(touch ran) é.png"


def test_page_filters_boxes_by_threshold_without_request(open_page, service):
    page = upload_image(open_page(service.url))
    detections = service.detect_one(IMAGE, threshold=0)["detections"]
    expect(page.locator(".box:visible")).to_have_count(len(service.detect_one(IMAGE)["detections"]))
    detection_counts = set()
    for threshold in (1, round((detections[0]["score"] + detections[-1]["score"]) / 2, 2), 0):
        page.get_by_label("Threshold").fill(f"{threshold:g}")
        detection_counts.add(expected_count := sum(detection["score"] >= threshold for detection in detections))
        expect(page.locator(".box:visible")).to_have_count(expected_count)
        expect(page.locator("#detections button:visible")).to_have_count(expected_count)
    assert (len(detection_counts), len(page.post_urls)) == (3, 1)
    viewport_bounds, box = page.locator("#viewport").bounding_box(), page.locator(".box[data-rank='0']").bounding_box()
    corners = box["x"], box["y"], box["x"] + box["width"], box["y"] + box["height"]
    origin = (viewport_bounds["x"], viewport_bounds["y"]) * 2
    image_coordinates = [
        (coordinate - offset) * 640 / viewport_bounds["width"]
        for coordinate, offset in zip(corners, origin, strict=True)
    ]
    assert image_coordinates == pytest.approx(detections[0]["box"], abs=1)


def test_page_displays_service_overlay_for_selection_and_view(open_page, service):
    page = upload_image(open_page(service.url, viewport={"width": 1366, "height": 800}))
    page.get_by_label("Threshold").fill("0")
    boxes = [detection["box"] for detection in service.detect_one(IMAGE, threshold=0)["detections"]]
    areas = [(x2 - x1) * (y2 - y1) for x1, y1, x2, y2 in boxes]
    rank = areas.index(min(areas))
    x1, y1, x2, y2 = boxes[rank]
    page.click("#viewport", position=compute_click_position(page, (x1 + x2) / 2, (y1 + y2) / 2))
    expected = fetch_overlay(service, view="sampling", detections=rank)
    assert compute_mean_error(get_displayed_image(page), expected) < 0.05
    expect(page.locator("#layer-table tbody tr")).to_have_count(2)
    page.screenshot(path=SCREENSHOT_DIRECTORY / "wide.png", full_page=True)
    for view in ("bins", "pyramid", "dilation"):
        page.get_by_role("radio", name=view).check()
        expected = fetch_overlay(service, view=view, detections="" if view == "dilation" else rank)
        assert compute_mean_error(get_displayed_image(page), expected) < 0.05

    page.get_by_role("radio", name="Pixel").check()
    page.click("#viewport", position=compute_click_position(page, 400, 200))
    page.get_by_role("radio", name="3").check()
    pixel = get_traced_pixel(page)
    assert pixel == pytest.approx([400, 200], abs=1)
    query = {"view": "points", "pixel": "{},{}".format(*pixel)}
    assert compute_mean_error(get_displayed_image(page), fetch_overlay(service, **query, depth=3)) < 0.05
    expect(page.locator("#layer-table")).to_contain_text("729")

    page.get_by_role("radio", name="1").check()
    page.get_by_label("Zoom").check()
    wait_until_idle(page)
    x1, y1, x2, y2 = service.detect_one(IMAGE, **query, depth=1, zoom=True)["overlay_box"]
    page.click("#viewport", position=compute_click_position(page, 160, 360))
    assert get_traced_pixel(page) == pytest.approx([x1 + (x2 - x1) / 4, y2 - (y2 - y1) / 4], abs=1.5)


def test_page_escapes_filename_and_curl_command_matches_saved_image(open_page, service, tmp_path):
    page = upload_image(open_page(service.url), filename=SPECIAL_CHARACTER_FILENAME)
    page.get_by_label("Threshold").fill("0")
    assert page.locator("aside img").count() == 0
    page.locator("#detections button").nth(2).click()
    displayed_image = get_displayed_image(page)
    with page.expect_download() as download:
        page.get_by_role("button", name="Save image").click()
    saved_png = Path(download.value.path()).read_bytes()
    # The saved image has the legend that the page shows as HTML.
    query = {"view": "sampling", "detections": 2, "threshold": 0, "overlay_size": 1600}
    assert saved_png == service.detect(IMAGE, {"Accept": "image/png"}, **query).content
    assert compute_mean_error(displayed_image, fetch_overlay(service, view="sampling", detections=2)) < 0.05

    page.get_by_role("button", name="Copy curl").click()
    expect(page.locator("#copy-status")).to_have_text("Copied")
    (tmp_path / SPECIAL_CHARACTER_FILENAME).write_bytes(IMAGE)
    subprocess.run(page.evaluate("navigator.clipboard.readText()"), shell=True, cwd=tmp_path, check=True)
    assert {path.read_bytes() for path in tmp_path.iterdir()} == {IMAGE, saved_png}


class RedirectHandler(BaseHTTPRequestHandler):
    """Responds as a proxy with a login page does."""

    def do_POST(self):
        self.rfile.read(int(self.headers["Content-Length"]))
        self.send_response(302)
        self.send_header("Location", "/login")
        self.end_headers()
        self.wfile.write(b"Log in")


def test_curl_command_fails_and_keeps_existing_png_on_error(open_page, service, tmp_path):
    command = upload_image(open_page(service.url)).inner_text("#curl-command")
    output_path = tmp_path / "a.boxes.png"
    output_path.write_bytes(b"earlier output")

    def assert_command_fails(command):
        assert subprocess.run(command, shell=True, cwd=tmp_path, capture_output=True).returncode != 0
        assert output_path.read_bytes() == b"earlier output"

    assert_command_fails(command)  # a.png does not exist.
    (tmp_path / "a.png").write_bytes(b"not an image")
    assert_command_fails(command)
    with HTTPServer(("127.0.0.1", 0), RedirectHandler) as proxy:
        threading.Thread(target=proxy.handle_request, daemon=True).start()
        assert_command_fails(command.replace(service.url, f"http://127.0.0.1:{proxy.server_port}"))


@pytest.mark.parametrize(("event", "field"), [("drop", "dataTransfer"), ("paste", "clipboardData")])
def test_page_opens_dropped_or_pasted_tiff(open_page, service, event, field):
    page = open_page(service.url)
    dispatch_script = """([event, field, bytes]) => {
        const files = new DataTransfer();
        files.items.add(new File([new Uint8Array(bytes)], "a.tif"));
        const EventClass = event === "drop" ? DragEvent : ClipboardEvent;
        document.body.dispatchEvent(new EventClass(event, {[field]: files, bubbles: true, cancelable: true}));
    }"""
    page.evaluate(dispatch_script, [event, field, list(b"not an image")])
    expect(page.get_by_role("alert")).to_contain_text("expected an image")
    page.evaluate(dispatch_script, [event, field, list(encode_image(make_image(size=(40, 60)), "TIFF"))])
    expect(page.locator("#image-size")).to_have_text("40 \N{MULTIPLICATION SIGN} 60")
    expect(page.get_by_role("alert")).to_be_hidden()
    assert compute_mean_error(get_displayed_image(page).resize((40, 60)), make_image(size=(40, 60))) < 4


def test_page_supports_keyboard_only_navigation(open_page, service):
    page = open_page(service.url)

    def press_tab_until_focused(selector):
        for _ in range(30):
            page.keyboard.press("Tab")
            if page.locator(f"{selector}:focus").count():
                return
        pytest.fail(f"Tab never reached {selector}")

    with page.expect_file_chooser() as chooser:
        press_tab_until_focused("#open-button")
        page.keyboard.press("Enter")
    chooser.value.set_files({"name": "a.png", "mimeType": "image/png", "buffer": IMAGE})
    expect(page.locator("#viewport")).to_be_visible()
    press_tab_until_focused("#viewport")
    for key in ("Shift+ArrowRight", "Shift+ArrowUp", "ArrowLeft", "Enter"):
        page.keyboard.press(key)
    assert get_traced_pixel(page) == [378, 192]
    press_tab_until_focused("#threshold")
    page.keyboard.press("Home")
    press_tab_until_focused("#detections li:nth-child(2) button")
    page.keyboard.press("Enter")
    press_tab_until_focused("[name=view]")
    page.keyboard.press("ArrowRight")
    assert compute_mean_error(get_displayed_image(page), fetch_overlay(service, view="bins", detections=1)) < 0.05


def test_page_supports_touch_and_fits_phone_width(open_page, service):
    phone_options = {
        "viewport": {"width": 320, "height": 640},
        "is_mobile": True,
        "has_touch": True,
        "color_scheme": "dark",
    }
    page = upload_image(open_page(service.url, **phone_options), filename="a_very_long_name_" * 6 + ".png")
    page.get_by_role("radio", name="Pixel").tap()
    page.tap("#viewport", position=compute_click_position(page, 320, 120))
    assert get_traced_pixel(page) == pytest.approx([320, 120], abs=3)
    page.screenshot(path=SCREENSHOT_DIRECTORY / "narrow.png", full_page=True)
    assert page.evaluate("document.documentElement.scrollWidth") == 320


def test_page_prompts_for_api_key_and_escapes_labels(open_page, bundle, tmp_path):
    with start_server(
        copy_with_labels(bundle, tmp_path / "bundle", "<b>cat</b>"), api_key="secret-key", precision="fp32"
    ) as service:
        page = open_page(service.url)
        expect(page.get_by_label("API key")).to_be_focused()
        page.set_input_files("#file-input", {"name": "a.png", "mimeType": "image/png", "buffer": IMAGE})
        for api_key in ("incorrect-key", "secret-key"):
            wait_until_idle(page)
            page.get_by_label("API key").fill(api_key)
            page.keyboard.press("Enter")
            if api_key == "incorrect-key":
                expect(page.get_by_role("alert")).to_contain_text("Invalid API key")
        expect(page.locator("#filename")).to_have_text("a.png")
        expect(page.get_by_label("API key")).to_be_hidden()
        expect(page.locator("#curl-command")).to_contain_text("Bearer $DEFORMSERVE_API_KEY")
        assert "<b>cat</b>" in page.inner_text("#detections") and "<b>cat</b>" in page.inner_text("#labels")
        assert "secret-key" not in page.content() + page.url

        for path, path_item in service.client.get("/openapi.json").json()["paths"].items():
            ((method, operation),) = path_item.items()
            is_rejected = service.client.request(method, path).status_code == 401
            assert is_rejected == bool(operation["security"]) == ("401" in operation["responses"])


def test_page_hides_controls_that_model_does_not_support(open_page, tmp_path):
    build_bundle(build_tiny_detector(spec=FAMILIES["spp-net"]), tmp_path, ["torchscript"])
    with start_server(tmp_path, precision="fp32") as service:
        page = upload_image(open_page(service.url))
        assert page.locator("#views label:visible").all_inner_texts() == ["Boxes", "Pyramid"]
        expect(page.locator("#trace-controls")).to_be_hidden()
        page.click("#viewport", modifiers=["Shift"])
        page.locator("#detections button").nth(1).click()
        expected = fetch_overlay(service, view="pyramid", detections=1)
        assert compute_mean_error(get_displayed_image(page), expected) < 0.05
        assert len(page.post_urls) == 2
        # In this family the pooled features do classify the region, and they cover the proposal itself.
        expect(page.locator("#explanation")).to_contain_text("They cover the proposal")
        expect(page.locator("#explanation")).not_to_contain_text("only adjust")


@pytest.mark.parametrize(
    ("case", "view", "expected_text"), [("dino", "points", "attended to"), ("yolox", "pyramid", "SPP block")]
)
def test_page_draws_the_attention_points_or_windows_of_a_detection(open_page, tmp_path, case, view, expected_text):
    detector = load_case(case)
    detector.spec = replace(detector.spec, threshold=0.01)
    build_bundle(detector, tmp_path, ["torchscript"])
    with start_server(tmp_path, precision="fp32") as service:
        page = upload_image(open_page(service.url))
        assert page.locator("#views label:visible").all_inner_texts() == ["Boxes", view.capitalize()]
        page.click("#viewport", modifiers=["Shift"])
        page.locator("#detections button").nth(1).click()
        assert compute_mean_error(get_displayed_image(page), fetch_overlay(service, view=view, detections=1)) < 0.05
        expect(page.locator("#explanation")).to_contain_text(expected_text)
        if view == "points":
            page.select_option("#layer", "decoder.layers.0")
            expect(page.locator("#legend")).to_contain_text("decoder.layers.0")


def test_docs_form_sends_request_and_returns_overlay_for_view(open_page, service):
    page = open_page(f"{service.url}/docs")
    page.get_by_text("/v1/detect").first.click()
    page.set_input_files("input[type=file]", {"name": "a.png", "mimeType": "image/png", "buffer": IMAGE})

    def execute_request():
        with page.expect_response("**/v1/detect*") as response:
            page.get_by_role("button", name="Execute").click()
        return response.value

    assert execute_request().json()["results"] == [service.detect_one(IMAGE) | {"name": "a.png"}]
    for view in ("points", "overview"):
        page.locator("tr[data-param-name=view] select").select_option(view)
        (result,) = execute_request().json()["results"]
        assert result["overlay"] == service.detect_one(IMAGE, view=view)["overlay"]
    page.get_by_label("Media Type").first.select_option("image/png")
    execute_request()
    expect(page.locator(".live-responses-table img")).to_have_js_property("naturalWidth", 640)
