"""Overlays draw shapes at the result's coordinates, and the request's parameters select them."""

import base64
import itertools
from typing import get_args

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from PIL import Image, ImageColor

from deformserve.service.schemas.params import DetectParams, View
from deformserve.service.schemas.results import (
    Bins,
    Detection,
    DilationMap,
    LayerSampling,
    PyramidLevel,
    Result,
    Sampling,
)
from deformserve.service.visualization.encoding import encode_overlay
from deformserve.service.visualization.layout import find_label_rectangle
from deformserve.service.visualization.overlay import draw_overlay
from deformserve.service.visualization.palette import COLORMAP, SHIFTED_BIN_COLOR, UNIT_COLOR, apply_colormap
from deformserve.service.visualization.text import Label, draw_labels, select_font
from deformserve.service.visualization.viewport import compute_viewport
from tests.support.images import (
    compute_mean_error,
    decode_image,
    encode_image,
    encode_with_orientation,
    make_encoded_image,
    make_image,
)
from tests.support.rectangles import compute_intersection_size

ACCEPT_PNG = {"Accept": "image/png"}
SAMPLING = Sampling(
    (400, 300),
    [LayerSampling("a", 8, 1, [(500, 100), (560, 100)], [(200, 200), (600, 400)], [0, 1])],
    Bins([(100, 400, 200, 500)], [(140, 440, 240, 540)]),
    [PyramidLevel(1, [(300, 350, 380, 450)])],
)


def render_view(view, size=(800, 600), sampling=SAMPLING, **result_fields):
    """Return `view` on a black background of `size`, for an 800 x 600 image with one detection."""
    result = Result(None, 800, 600, [Detection("a", 0, 1, (20, 40, 60, 80), sampling)], **result_fields)
    params = DetectParams(response_image_format="png", view=view, legend=False)
    return decode_image(draw_overlay(np.zeros((*size[::-1], 3), np.uint8), result, params))


def find_color_center(overlay, color):
    rows, columns = np.nonzero((np.abs(np.asarray(overlay, int) - color) < 24).all(2))
    return np.array([columns.min() + columns.max() + 1, rows.min() + rows.max() + 1]) / 2


@pytest.mark.parametrize("scale", [0.75, 1, 3])
def test_overlay_draws_shapes_at_their_coordinates_at_any_scale(scale):
    size = round(800 * scale), round(600 * scale)
    points_overlay, bins_overlay = render_view("points", size), render_view("bins", size)
    for color, position in ((UNIT_COLOR, (400, 300)), (apply_colormap(0), (200, 200)), (apply_colormap(1), (600, 400))):
        np.testing.assert_allclose(find_color_center(points_overlay, color), np.multiply(position, scale), atol=1)
    assert min(points_overlay.getpixel((round(560 * scale), round(100 * scale)))) > 90
    np.testing.assert_allclose(
        find_color_center(bins_overlay, SHIFTED_BIN_COLOR), np.multiply((190, 490), scale), atol=1
    )


def test_overlay_draws_only_the_shapes_of_its_view():
    shape_positions = {"point": (600, 400), "bin": (240, 520), "cell": (380, 420), "box": (60, 70)}

    def list_drawn_shapes(view):
        pixels = np.asarray(render_view(view))
        return {shape for shape, (x, y) in shape_positions.items() if pixels[y - 1 : y + 2, x - 1 : x + 2].max() > 50}

    assert {view: list_drawn_shapes(view) for view in get_args(View)} == {
        "overview": {"box", "point", "bin"},
        "sampling": {"box", "point", "bin"},
        "boxes": {"box"},
        "points": {"box", "point"},
        "bins": {"box", "bin"},
        "pyramid": {"box", "cell"},
        "dilation": set(),
        "photo": set(),
    }


def test_heatmap_maximum_is_at_the_unit_with_the_largest_dilation():
    values = np.ones((6, 8))
    values[2, 5] = 3
    heatmap = render_view("dilation", (400, 300), dilation=DilationMap("a", (10, 30), (100, 100), values.tolist()))
    np.testing.assert_allclose(find_color_center(heatmap, 0.68 * COLORMAP[-1]), (510 / 2, 230 / 2), atol=1)
    np.testing.assert_allclose(heatmap.getpixel((5, 290)), 0.68 * COLORMAP[0], atol=1)


@given(st.lists(st.floats(-1e12, 1e12), min_size=4, max_size=4), st.sampled_from(get_args(View)), st.integers(1, 90))
def test_overlay_accepts_extreme_coordinates_and_sizes(box, view, width):
    layer = LayerSampling("a", 8, 1, [(0, 0), (8, 0)], [box[:2], box[2:]], [0, 1])
    sampling = Sampling((1, 1), [layer], Bins([(0, 0, 9, 9)], [box]), [PyramidLevel(1, [box])])
    assert render_view(view, (width, 91 - width), sampling).size == (width, 91 - width)


@pytest.mark.parametrize("label", ["żółw", "ağaç", "xe đạp", "собака", "γάτα", "बिल्ली", "自行车", "ねこ", "고양이"])
def test_select_font_has_a_glyph_for_every_character(label):
    font = select_font(label, 24)
    missing_glyph = bytes(font.getmask("\U0010ffff"))
    assert all(bytes(font.getmask(character)) != missing_glyph for character in label)


@pytest.mark.parametrize("size", [(96, 64), (640, 480), (4096, 3072), (300, 4000)])
def test_labels_are_legible_in_bounds_and_disjoint(size):
    overlay, box = Image.new("RGB", size, "white"), (0.3 * size[0], 0, size[0], 0.9 * size[1])
    first, second = draw_labels(
        overlay, [Label(name, 0.5, box, (255, 255, 255)) for name in ("a\nvery long " * 30, "Ag")]
    )
    assert first[3] <= second[1] or second[3] <= first[1] or first[2] <= second[0]
    for rectangle in (first, second):
        assert min(rectangle) >= 0 and rectangle[2] <= size[0] + 1 and rectangle[3] <= size[1]
        text_row_mask = (np.asarray(overlay.crop(rectangle).convert("L")) < 160).any(1)
        assert text_row_mask.sum() >= max(7, min(size) / 80)


_BOXES = st.tuples(st.floats(0, 300), st.floats(0, 220), st.floats(0, 120), st.floats(0, 120)).map(
    lambda box: (box[0], box[1], min(320, box[0] + box[2]), min(240, box[1] + box[3]))
)


@given(st.lists(_BOXES, min_size=1, max_size=30))
def test_label_rectangles_touch_their_boxes_and_never_overlap(boxes):
    occupied = []
    for box in boxes:
        if (rectangle := find_label_rectangle(box, (70, 18), (320, 240), occupied)) is None:
            assert occupied
            continue
        assert min(compute_intersection_size(rectangle, box)) >= -0.5
        assert compute_intersection_size(rectangle, (0, 0, 320, 240)) == (70, 18)
        assert all(min(compute_intersection_size(rectangle, other)) <= 0 for other in occupied)
        occupied.append(rectangle)


def test_labels_use_box_edges_when_corners_are_occupied_and_are_omitted_when_edges_are():
    labels = [Label("person", 0.5, (200, 100, 260, 300), (255, 0, 0))] * 100
    rectangles = draw_labels(Image.new("RGB", (640, 480)), labels)
    assert 12 <= len(rectangles) < 100
    assert all(min(compute_intersection_size(*pair)) <= 0 for pair in itertools.combinations(rectangles, 2))


def test_legend_is_returned_as_data_when_not_drawn(service):
    assert "overlay_legend" not in service.detect_one(make_encoded_image(), view="points")
    unit, grid, weight = service.detect_one(make_encoded_image(), view="points", legend=False)["overlay_legend"]
    assert (ImageColor.getrgb(*unit["colors"]), unit["mark"], grid["mark"]) == (UNIT_COLOR, "dot", "cross")
    assert [ImageColor.getrgb(weight["colors"][index]) for index in (0, -1)] == [apply_colormap(0), apply_colormap(1)]
    assert weight["limits"] == ["0", "1"]


@pytest.mark.parametrize("orientation", range(1, 9))
def test_overlay_and_sampling_are_independent_of_exif_orientation(service, orientation):
    query = {"offsets": True, "dilation": True, "depth": 3, "pixel": "30,100", "view": "sampling", "threshold": 0}
    for zoom_query in ({}, {"zoom": True}):
        expected_result = service.detect_one(make_encoded_image(), **query, **zoom_query)
        actual_result = service.detect_one(encode_with_orientation(make_image(), orientation), **query, **zoom_query)
        assert actual_result == expected_result
    # A large JPEG is decoded at a fraction of its size, which is a separate code path.
    large_image = make_image(size=(1600, 1200))
    query = {"view": "points", "pixel": "300,1000", "depth": 1, "overlay_size": 400, "legend": False}
    expected = service.detect(encode_image(large_image, "BMP"), ACCEPT_PNG, **query)
    jpeg_data = encode_with_orientation(large_image, orientation, "JPEG", quality=98, subsampling=0)
    overlay = decode_image(service.detect(jpeg_data, ACCEPT_PNG, **query).content)
    np.testing.assert_allclose(find_color_center(overlay, UNIT_COLOR), (75, 250), atol=1)
    assert compute_mean_error(overlay, decode_image(expected.content)) < 1.5


def test_detections_parameter_selects_the_traced_and_drawn_detections(service):
    data = make_encoded_image()
    all_detections = service.detect_one(data, threshold=0, offsets=True)["detections"]
    detections = service.detect_one(data, threshold=0, offsets=True, detections="4,1,77")["detections"]
    expected = [all_detections[rank]["sampling"] if rank in (1, 4) else None for rank in range(6)]
    assert [detection.get("sampling") for detection in detections] == expected
    overlays = {
        service.detect(data, ACCEPT_PNG, threshold=0, view="bins", detections=rank).content for rank in range(3)
    }
    assert len(overlays) == 3


def test_overlay_parameters_select_format_size_and_legend(service):
    data = make_encoded_image()
    result = service.detect_one(data, view="dilation", overlay_format="png", overlay_size=320)
    assert set(result) == {"name", "width", "height", "detections", "overlay"}
    overlay = decode_image(base64.b64decode(result["overlay"]))
    assert (overlay.format, overlay.size) == ("PNG", (320, 240))
    response = service.detect(data, ACCEPT_PNG, view="dilation", overlay_size=320, legend=False)
    assert 0 < (np.asarray(decode_image(response.content)) != np.asarray(overlay)).any(2).mean() < 0.2


def test_overlay_of_photo_view_equals_the_image(service):
    response = service.detect(make_encoded_image(), ACCEPT_PNG, view="photo")
    assert compute_mean_error(decode_image(response.content), make_image()) == 0


def test_zoomed_overlay_contains_every_point_and_reports_its_viewport(service):
    original = make_image(size=(640, 480))
    query = {"view": "points", "pixel": "400,200", "depth": 1, "zoom": True, "legend": False, "overlay_format": "png"}
    result = service.detect_one(encode_image(original), **query)
    (sampling,), (x1, y1, x2, y2) = result["pixels"], result["overlay_box"]
    assert all(x1 <= x <= x2 and y1 <= y <= y2 for x, y in sampling["layers"][0]["points"])
    assert (x2 - x1) / (y2 - y1) == pytest.approx(4 / 3, abs=0.01)
    overlay = decode_image(base64.b64decode(result["overlay"]))
    np.testing.assert_allclose(
        find_color_center(overlay, UNIT_COLOR), np.subtract(sampling["unit"], (x1, y1)) * 640 / (x2 - x1), atol=1
    )
    expected_background = original.transform(overlay.size, Image.Transform.EXTENT, result["overlay_box"]).convert("L")
    assert np.corrcoef(np.ravel(expected_background), np.ravel(overlay.convert("L")))[0, 1] > 0.9


@given(st.floats(0, 800), st.floats(0, 600), st.floats(60, 400), st.floats(0, 300))
def test_viewport_fits_its_content_and_stays_within_the_image(x, y, width, height):
    box = x1, y1, x2, y2 = min(x, 800 - width), min(y, 600 - height), min(x + width, 800), min(y + height, 600)
    result = Result(None, 800, 600, [Detection("a", 0, 1, box)])
    left, top, right, bottom = compute_viewport(result, DetectParams(overlay=True, zoom=True))
    assert min(left, top, 800 - right, 600 - bottom, x1 - left, y1 - top, right - x2, bottom - y2) >= -0.01
    assert right - left == pytest.approx(1.2 * max(width, height * 4 / 3), abs=0.02)


def test_detect_route_rejects_overlay_over_the_response_size_limit(service):
    noise = encode_image(Image.fromarray(np.random.default_rng(0).integers(0, 256, (900, 900, 3), np.uint8)), "BMP")
    query = {"view": "photo", "overlay_format": "png"}
    assert service.detect(noise, **query).status_code == 200
    response = service.detect(files=[("file", noise)] + [("file", make_encoded_image())] * 127, **query)
    error = response.json()["error"]
    assert (response.status_code, error["code"], error["index"]) == (413, "answer_too_large", 0)
    assert "the limit is 256 MB divided by 128 images" in error["message"]


_NUMBER_STRINGS = st.one_of(st.integers(-1, 4), st.integers(), st.floats()).map(str)
_VALID_PARAMETERS = {
    "threshold": st.just("0"),
    "view": st.sampled_from(get_args(View)),
    "detections": st.lists(st.integers(0, 7).map(str), max_size=3).map(",".join),
    "pixel": st.lists(
        st.tuples(st.floats(0, 160), st.floats(0, 120)).map(lambda pair: "{},{}".format(*pair)), max_size=2
    ),
    "depth": st.integers(1, 3),
    "layer": st.sampled_from(["neck.blocks.0", "neck.blocks.2"]),
    "overlay_size": st.integers(64, 300),
    **dict.fromkeys(("offsets", "overlay", "dilation", "zoom", "legend"), st.booleans()),
}


@given(st.fixed_dictionaries({}, optional=_VALID_PARAMETERS), st.sampled_from(["*/*", "image/jpeg"]))
def test_detect_route_accepts_any_combination_of_valid_parameters(service, query, accept):
    assert service.detect(make_encoded_image(), {"Accept": accept}, **query).status_code == 200


@given(
    st.dictionaries(
        st.sampled_from([*_VALID_PARAMETERS, "group", "overlay_format"]) | st.text(max_size=4),
        st.text(max_size=6) | _NUMBER_STRINGS | st.lists(_NUMBER_STRINGS, max_size=3).map(",".join),
        max_size=2,
    )
)
def test_detect_route_returns_200_or_400_for_any_query(service, query):
    response = service.client.post("/v1/detect", content=make_encoded_image(), params=query)
    assert response.status_code == 200 or (response.status_code == 400 and response.json()["error"]["message"])


@given(st.integers(1, 70), st.integers(1, 70))
def test_encode_overlay_as_png_is_lossless(width, height):
    pixels = np.random.default_rng(width).integers(0, 256, (height, width, 3), np.uint8)
    data = encode_overlay(Image.fromarray(pixels), "png")
    decode_image(data).verify()
    assert np.array_equal(decode_image(data), pixels)
