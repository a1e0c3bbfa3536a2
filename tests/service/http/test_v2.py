"""The Open Inference Protocol, through Triton's own client."""

import base64
import json
import struct
from contextlib import suppress

import numpy as np
import pytest
import tritonclient.http as triton
from hypothesis import given, settings
from hypothesis import strategies as st
from tritonclient.utils import InferenceServerException

from deformserve.service.http.tensors import JSON_LENGTH_HEADER, parse_infer_request
from deformserve.service.schemas.errors import RequestError
from tests.support.images import make_encoded_image

INFER_PATH = "/v2/models/default/infer"
IMAGES = [make_encoded_image(0), make_encoded_image(1, (90, 200)), make_encoded_image(2)]


@pytest.fixture
def client(service):
    with triton.InferenceServerClient(service.url.removeprefix("http://")) as client:
        yield client


def build_image_input(images, shape=None, binary=True):
    elements = np.array(images if binary else list(map(base64.b64encode, images)), object).reshape(shape or -1)
    return [triton.InferInput("image", list(elements.shape), "BYTES").set_data_from_numpy(elements, binary)]


def assert_same_as_v1(result, service, **query):
    boxes, scores, labels, counts = map(result.as_numpy, ("boxes", "scores", "labels", "counts"))
    expected = [service.detect_one(image, **query)["detections"] for image in IMAGES]
    assert counts.tolist() == list(map(len, expected))
    assert boxes.shape == (len(IMAGES), max(1, *counts), 4) == (*scores.shape, 4) == (*labels.shape, 4)
    for index, (count, detections) in enumerate(zip(counts, expected, strict=True)):
        np.testing.assert_allclose(
            boxes[index, :count].ravel(), [value for detection in detections for value in detection["box"]], atol=0.011
        )
        np.testing.assert_allclose(scores[index, :count], [detection["score"] for detection in detections], atol=1.1e-4)
        assert labels[index].tolist() == [detection["label_id"] for detection in detections] + [-1] * (
            labels.shape[1] - count
        )
        assert not boxes[index, count:].any() and not scores[index, count:].any()
    return counts


def test_v2_matches_v1_with_triton_client_defaults(client, service):
    initial_count = service.get_metric("images_total")
    result = client.infer("default", build_image_input(IMAGES))
    assert service.get_metric("images_total") == initial_count + 3
    assert service.get_metric("requests_total", route="/v2/models/{name}/infer", status="200") > 0
    assert assert_same_as_v1(result, service).sum() > 0
    assert "binary_data_size" in result.get_output("boxes")["parameters"]


@pytest.mark.parametrize("binary", [True, False])
@pytest.mark.parametrize("compression", [None, "gzip", "deflate"])
def test_v2_returns_padded_outputs_for_json_binary_and_compressed_requests(client, service, binary, compression):
    threshold = max(service.detect_one(image, threshold=0)["detections"][2]["score"] for image in IMAGES)
    names = ("counts", "labels", "scores", "boxes")
    result = client.infer(
        "tiny",
        build_image_input(IMAGES, (3, 1), binary),
        "1",
        [triton.InferRequestedOutput(name, binary_data=binary and name != "labels") for name in names],
        request_id="request-1",
        priority=1,
        request_compression_algorithm=compression,
        response_compression_algorithm=compression,
        parameters={"threshold": threshold},
    )
    assert len(set(assert_same_as_v1(result, service, threshold=threshold))) > 1
    response = result.get_response()
    assert (response["id"], response["model_name"]) == ("request-1", "tiny")
    assert tuple(output["name"] for output in response["outputs"]) == names
    assert ["data" in output for output in response["outputs"]] == [not binary, True, not binary, not binary]


def test_v2_pads_empty_result_to_one_detection(client, service):
    assert not assert_same_as_v1(
        client.infer("default", build_image_input(IMAGES), parameters={"threshold": 1}), service, threshold=1
    ).any()


def test_v2_reads_raw_request_as_one_image(service):
    response = service.client.post(INFER_PATH, content=IMAGES[0], headers={JSON_LENGTH_HEADER: "0"})
    result = triton.InferResult.from_response_body(response.content, header_length=response.headers[JSON_LENGTH_HEADER])
    assert result.as_numpy("counts").tolist() == [len(service.detect_one(IMAGES[0])["detections"])]


def test_v2_reports_health_and_metadata(client):
    assert client.is_server_live() and client.is_server_ready()
    assert client.is_model_ready("default") and client.is_model_ready("tiny", "1")
    assert not client.is_model_ready("other") and not client.is_model_ready("tiny", "2")
    assert "binary_tensor_data" in client.get_server_metadata()["extensions"]
    metadata, result = client.get_model_metadata("default"), client.infer("default", build_image_input(IMAGES))
    assert metadata["inputs"] == [{"name": "image", "datatype": "BYTES", "shape": [-1]}]
    for declared_output, actual_output in zip(metadata["outputs"], result.get_response()["outputs"], strict=True):
        assert (declared_output["name"], declared_output["datatype"]) == (
            actual_output["name"],
            actual_output["datatype"],
        )
        assert all(
            size in (-1, actual) for size, actual in zip(declared_output["shape"], actual_output["shape"], strict=True)
        )
    assert client.get_model_config("default")["input"] == [{"name": "image", "data_type": "TYPE_STRING", "dims": [-1]}]


def test_v2_accepts_triton_scheduling_parameters(client, service):
    scheduling = {"priority": 1, "timeout": 10**7, "sequence_start": True, "sequence_end": True}
    for sequence_id in (7, "seven"):
        result = client.infer(
            "default", build_image_input(IMAGES), sequence_id=sequence_id, query_params={"tenant": "a"}, **scheduling
        )
        assert_same_as_v1(result, service)


def test_v2_ignores_unknown_output_parameters(service):
    tensor = {"name": "image", "datatype": "BYTES", "shape": [1], "data": [base64.b64encode(IMAGES[0]).decode()]}
    outputs = [{"name": "counts", "parameters": {"content_type": "np", "classification": 0}}]
    response = service.client.post(INFER_PATH, json={"inputs": [tensor], "outputs": outputs}).raise_for_status()
    assert [output["data"] for output in response.json()["outputs"]] == [
        [len(service.detect_one(IMAGES[0])["detections"])]
    ]


def build_shared_memory_output():
    output = triton.InferRequestedOutput("scores")
    output.set_shared_memory("region", 9)
    return output


def build_fp32_input():
    return [triton.InferInput("image", [1, 3], "FP32").set_data_from_numpy(np.zeros((1, 3), np.float32))]


@pytest.mark.parametrize(
    ("arguments", "status", "cause"),
    [
        ({"model_name": "other"}, 404, "this server has `tiny`"),
        ({"model_version": "2"}, 404, "unknown version `2`"),
        ({"inputs": build_fp32_input()}, 400, "with datatype BYTES"),
        ({"inputs": build_image_input([make_encoded_image(), b"text"])}, 415, "image 1: expected an image"),
        ({"inputs": build_image_input([b"a"] * 129)}, 413, "queue_images is 128"),
        ({"inputs": [triton.InferInput("image", [1], "BYTES").set_shared_memory("a", 9)]}, 400, "shared memory"),
        ({"inputs": build_image_input(IMAGES) * 2}, 400, "one BYTES input"),
        ({"outputs": [triton.InferRequestedOutput("masks")]}, 400, "masks"),
        ({"outputs": [triton.InferRequestedOutput("scores", class_count=3)]}, 400, "classification"),
        ({"parameters": {"threshold": 2}}, 400, "threshold"),
        ({"parameters": {"treshold": 0.1}}, 400, "unknown field `treshold`"),
        ({"parameters": {"offsets": True}}, 400, "use /v1/detect for offsets"),
        ({"query_params": {"threshold": 0.1}}, 400, "threshold: /v2 does not accept it in the query string"),
        ({"outputs": [build_shared_memory_output()]}, 400, "output `scores`: classification and shared memory"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_v2_errors_are_readable_by_triton_client(client, arguments, status, cause):
    with pytest.raises(InferenceServerException) as raised:
        client.infer(**{"model_name": "default", "inputs": build_image_input(IMAGES)} | arguments)
    assert raised.value.status() == str(status)
    assert cause in raised.value.message()


def build_binary_request(elements, **overrides):
    binary = b"".join(struct.pack("<I", len(element)) + element for element in elements)
    tensor = {"name": "image", "datatype": "BYTES", "shape": [len(elements)]}
    header = json.dumps({"inputs": [tensor | {"parameters": {"binary_data_size": len(binary)}} | overrides]}).encode()
    return header + binary, len(header)


_ELEMENTS = st.lists(st.binary(max_size=9), min_size=1, max_size=4)
_JSON_VALUES = st.recursive(
    st.none() | st.booleans() | st.integers() | st.integers(0, 5) | st.floats() | st.text(max_size=4),
    lambda inner: (
        st.lists(inner, max_size=3) | st.dictionaries(st.just("binary_data_size") | st.text(), inner, max_size=2)
    ),
    max_leaves=5,
)


@given(_ELEMENTS, st.integers(-9, 9).filter(bool))
def test_v2_parser_round_trips_elements_and_rejects_wrong_lengths(elements, length_delta):
    body, length = build_binary_request(elements)
    assert [upload.data for upload in parse_infer_request(body, str(length), 4)[0]] == elements
    wrong_count_body, wrong_count_length = build_binary_request(elements, shape=[len(elements) + length_delta])
    for invalid_body, json_length in (
        (body[:length_delta] if length_delta < 0 else body + bytes(length_delta), length),
        (wrong_count_body, wrong_count_length),
    ):
        with pytest.raises(RequestError):
            parse_infer_request(invalid_body, str(json_length), 4)


@settings(max_examples=300)
@given(_ELEMENTS, st.dictionaries(st.sampled_from(["shape", "data", "parameters", "name"]), _JSON_VALUES), st.data())
def test_v2_parser_accepts_or_rejects_any_body(elements, overrides, data):
    body, length = build_binary_request(elements, **overrides)
    offset = data.draw(st.integers(0, len(body)))
    body = body[:offset] + data.draw(st.binary(max_size=2)) + body[offset + data.draw(st.integers(0, 1)) :]
    header = data.draw(st.sampled_from([str(length), None]) | st.integers().map(str) | st.text())
    with suppress(RequestError):
        assert 1 <= len(parse_infer_request(body, header, 4)[0]) <= 4


@pytest.mark.parametrize(
    "body",
    [
        b"",
        b"[" * 100_000,
        b'{"x":' * 100_000,
        build_binary_request([b""], shape=[2**63] * 8)[0],
        build_binary_request([b""], shape=[2**63] * 100_000)[0],
        build_binary_request([], shape=[1], parameters=None, data=[[]] * 100_000)[0],
        build_binary_request([], shape=[1], parameters=None, data=["\ud800"])[0],
    ],
    ids=range(7),
)
def test_v2_rejects_pathological_body_quickly(service, body):
    response = service.client.post(INFER_PATH, content=body, timeout=10)
    assert response.status_code in (400, 413)
    assert isinstance(response.json()["error"], str)
