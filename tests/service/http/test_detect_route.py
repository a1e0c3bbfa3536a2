"""`POST /v1/detect`, through a real server and worker."""

import base64
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import msgspec
import numpy as np
import pytest
import torch
from PIL import Image

from deformserve.service.schemas.results import DetectResponse
from tests.support.images import compute_mean_error, decode_image, encode_image, make_encoded_image, make_image
from tests.support.tiny import SPEC, build_tiny_detector

pytestmark = pytest.mark.gpu


def get_boxes(result):
    return np.array([detection["box"] for detection in result["detections"]])


def build_file_parts(images):
    return [("file", (f"{index}.png", image)) for index, image in enumerate(images)]


def test_detect_returns_model_outputs_in_original_image_coordinates(service):
    image = make_image(3, (300, 150))
    pixels = torch.from_numpy(np.array(image.resize((128, 64), Image.Resampling.BILINEAR)))[None]
    expected_boxes, scores, labels = (
        output[0] for output in build_tiny_detector()(pixels, torch.tensor([[64, 128]]))[:3]
    )
    order = scores.argsort(descending=True)

    response = service.detect(encode_image(image), {"Content-Type": "application/x-www-form-urlencoded"}, threshold=0)
    body = msgspec.json.decode(response.content, type=DetectResponse)
    (result,) = body.results
    assert (body.model, result.width, result.height, result.overlay) == ("tiny", 300, 150, None)
    assert [detection.label for detection in result.detections] == [SPEC.labels[label] for label in labels[order]]
    np.testing.assert_allclose([detection.score for detection in result.detections], scores[order], atol=1e-3)
    np.testing.assert_allclose(
        [detection.box for detection in result.detections], expected_boxes[order] * 300 / 128, atol=0.1
    )
    assert b"sampling" not in response.content


def test_detect_returns_results_in_order_for_every_body_format(service):
    blank_image = encode_image(Image.new("RGB", (160, 120)))
    images = [
        make_encoded_image(0),
        make_encoded_image(1, (90, 200)),
        blank_image,
        make_encoded_image(2),
        make_encoded_image(3, (1, 1)),
    ]
    single_results = [service.detect_one(image, threshold=0) for image in images]
    multipart_results = service.detect(files=build_file_parts(images), threshold=0).json()["results"]
    base64_images = [base64.b64encode(image).decode() for image in images]
    json_results = service.detect(json={"images": base64_images}, threshold=0).json()["results"]
    assert [result["name"] for result in multipart_results] == [f"{index}.png" for index in range(5)]
    for results in (multipart_results, json_results):
        np.testing.assert_allclose(list(map(get_boxes, results)), list(map(get_boxes, single_results)), atol=0.1)


def test_detect_filters_by_threshold(service):
    scores = [detection["score"] for detection in service.detect_one(make_encoded_image(), threshold=0)["detections"]]
    assert len(service.detect_one(make_encoded_image(), threshold=scores[2])["detections"]) == 3
    assert len(service.detect_one(make_encoded_image())["detections"]) == sum(
        score >= SPEC.threshold for score in scores
    )
    assert service.detect_one(make_encoded_image(), threshold=1, offsets=True, overlay=True)["detections"] == []


def test_detect_returns_sampling_points_and_bins_with_offsets(service):
    sampling = service.detect_one(make_encoded_image(), offsets=True, threshold=0)["detections"][0]["sampling"]
    assert [[len(layer[key]) for key in ("points", "regular", "weights")] for layer in sampling["layers"]] == [
        [9, 9, 9],
        [81, 81, 81],
    ]
    assert sampling["layers"][0]["points"] != sampling["layers"][0]["regular"]
    assert np.shape(sampling["bins"]["shifted"]) == np.shape(sampling["bins"]["regular"]) == (64, 4)


def test_detect_returns_overlay_in_json_or_as_image(service):
    image = make_image(size=(640, 480))
    result = service.detect_one(encode_image(image), overlay=True, threshold=0)
    assert "sampling" not in result["detections"][0]
    assert (
        result["overlay"] == service.detect_one(encode_image(image), overlay=True, offsets=True, threshold=0)["overlay"]
    )
    json_overlay = decode_image(base64.b64decode(result["overlay"]))
    for image_format in ("png", "jpeg"):
        response = service.detect(encode_image(image), {"Accept": f"image/{image_format}"}, threshold=0)
        assert (response.headers["content-type"], decode_image(response.content).format) == (
            f"image/{image_format}",
            image_format.upper(),
        )
        assert (
            compute_mean_error(decode_image(response.content), json_overlay)
            < compute_mean_error(json_overlay, image) / 2
        )
    no_detections_response = service.detect(encode_image(image), {"Accept": "image/png"}, threshold=1)
    assert compute_mean_error(decode_image(no_detections_response.content), image) == 0


def test_detect_downscales_large_overlay_and_strips_metadata(service):
    large_image = encode_image(make_image(size=(8192, 400)), "JPEG", comment="private")
    overlay = service.detect(large_image, {"Accept": "image/jpeg"}).content
    assert decode_image(overlay).size == (4096, 200)
    assert b"private" not in overlay


@pytest.mark.parametrize(
    ("request_arguments", "status", "cause"),
    [
        ({"image": b""}, 400, "empty"),
        ({"image": b"image.jpg"}, 415, "expected an image"),
        ({"image": make_encoded_image()[:900]}, 400, "corrupt or truncated"),
        ({"image": make_encoded_image(), "threshold": "high"}, 400, "threshold"),
        ({"image": make_encoded_image(), "threshold": 1.5}, 400, "threshold"),
        ({"image": make_encoded_image(), "threshold": "nan"}, 400, "threshold"),
        ({"image": make_encoded_image(), "offsets": "maybe"}, 400, "offsets"),
        ({"image": make_encoded_image(), "depth": 4}, 400, "depth: Input should be less than or equal to 3"),
        ({"image": make_encoded_image(), "group": 1}, 400, "last offset group is 0"),
        ({"image": make_encoded_image(), "layer": "neck"}, 400, "layers are neck.blocks.0, neck.blocks.1"),
        ({"image": make_encoded_image(), "view": "heat"}, 400, "'dilation'"),
        ({"image": make_encoded_image(), "pixel": "12"}, 400, "pixel: expected x,y"),
        ({"image": make_encoded_image(), "pixel": "inf,3"}, 400, "pixel: Input should be a finite number"),
        ({"image": make_encoded_image(), "images": 2}, 400, "images: unknown parameter"),
        ({"image": make_encoded_image(), "pixel": "161,3"}, 400, "outside the 160 x 120 image"),
        ({"image": make_encoded_image(), "pixel": ["1,1"] * 33}, 400, "at most 32"),
        ({"image": make_encoded_image(), "detections": "best"}, 400, "detections"),
        ({"image": make_encoded_image(), "overlay_size": 5000}, 400, "4096"),
        ({"image": make_encoded_image(), "treshold": 0.5}, 400, "treshold: unknown parameter"),
        ({"image": make_encoded_image(), "headers": {"Content-Encoding": "br"}}, 415, "Content-Encoding"),
        ({"json": {"images": []}}, 400, "no images"),
        ({"json": {"image": "aGk="}}, 400, "unknown field `image`"),
        ({"json": {"images": ["aGk=", "?!"]}}, 400, "image 1: invalid base64"),
        ({"json": {"images": ["https://example.invalid/a.jpg"]}}, 400, "never fetched"),
        ({"json": {"images": ["aGk="] * 129}}, 413, "queue_images is 128"),
        ({"files": build_file_parts([make_encoded_image(), b"text"])}, 415, "image 1 (1.png)"),
        (
            {"files": [*build_file_parts([make_encoded_image()]), ("threshold", (None, "0.5"))]},
            400,
            "parameters in the URL",
        ),
        (
            {"files": build_file_parts([make_encoded_image()] * 2), "headers": {"Accept": "image/png"}},
            406,
            "overlay=true",
        ),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_detect_reports_cause_of_invalid_request(service, request_arguments, status, cause):
    response = service.detect(**request_arguments)
    assert response.status_code == status
    assert cause in response.json()["error"]["message"]
    assert "Traceback" not in service.read_log()


def test_detect_batches_isolates_errors_and_counts_exactly_under_load(service):
    images = [make_encoded_image(seed) for seed in range(6)]
    expected = [get_boxes(service.detect_one(image, threshold=0)) for image in images]
    metric_names = "images_total", "batch_size_sum", "batch_size_count"
    initial_values = [service.get_metric(name) for name in metric_names]

    def send_request(index):
        if index % 4 == 3:
            assert service.detect(images[0][:500]).status_code == 400
        else:
            results = service.detect(files=build_file_parts([images[index % 6]] * 2), threshold=0).json()["results"]
            np.testing.assert_allclose(list(map(get_boxes, results)), [expected[index % 6]] * 2, atol=0.1)

    with ThreadPoolExecutor(32) as executor:
        list(executor.map(send_request, range(200)))
    image_count, batched_image_count, batch_count = (
        service.get_metric(name) - initial_value
        for name, initial_value in zip(metric_names, initial_values, strict=True)
    )
    assert image_count == batched_image_count == 300
    assert batched_image_count / batch_count > 1
    assert service.get_metric("queue_depth") == 0


def test_metrics_describe_requests_and_contain_no_user_text(service):
    assert service.detect(files=[("file", ("secret.png", make_encoded_image()))], overlay=True).status_code == 200
    assert service.client.get("/secret").json()["error"]["code"] == "not_found"
    assert service.get_metric("requests_total", route="/v1/detect", status="200") > 0
    assert service.get_metric("requests_total", route="other", status="404") > 0
    assert all(
        service.get_metric("stage_seconds_sum", stage=stage) > 0 for stage in ("queue", "decode", "infer", "draw")
    )
    (model,) = service.client.get("/v1/models").json()["models"]
    assert service.get_metric("model_info", digest=model["digest"], **model["workers"][0]) == 1
    assert (service.get_metric("workers_live"), service.get_metric("worker_restarts_total")) == (1, 0)
    assert (service.get_metric("gpu_memory_used_bytes") > 0) == torch.cuda.is_available()
    assert "secret" not in service.client.get("/metrics").text


def test_api_process_loads_neither_torch_nor_image_library(service):
    libraries = Path(f"/proc/{service.process.pid}/maps").read_text()
    assert [name for name in ("libtorch", "onnxruntime", "_imaging", "msgspec") if name in libraries] == ["msgspec"]
