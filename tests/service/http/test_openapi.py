"""The OpenAPI document is valid and complete, and matches the responses."""

import re
from unittest.mock import Mock

import jsonschema
import pytest
from openapi_spec_validator import validate

from deformserve.models.errors import ImageError
from deformserve.service.http.app import build_api_routes
from deformserve.service.http.openapi import ERRORS_BY_STATUS
from deformserve.service.schemas.errors import RequestError
from deformserve.service.settings import Settings
from tests.support.images import make_encoded_image
from tests.support.programs import ROOT


@pytest.fixture(scope="module")
def document(service):
    return service.client.get("/openapi.json").json()


def list_operations(document):
    return [(path, method, operation) for path, item in document["paths"].items() for method, operation in item.items()]


def check_schema(instance, schema, document):
    """Validate `instance` against `schema`, and also reject the fields that the schema does not list."""
    schemas = {
        name: component | {"additionalProperties": False}
        for name, component in document["components"]["schemas"].items()
    }
    jsonschema.validate(instance, schema | {"components": {"schemas": schemas}})


def check_response(response, operation, document):
    content = operation["responses"][str(response.status_code)]["content"]
    media_type = content[response.headers["content-type"].partition(";")[0]]
    if media_type is content.get("application/json"):
        check_schema(response.json(), media_type["schema"], document)


def test_openapi_document_is_valid_and_lists_every_route(document):
    validate(document)
    assert set(document["paths"]) == {route.path for route in build_api_routes(Mock(), Settings())}
    assert all(
        parameter["description"] for *_, operation in list_operations(document) for parameter in operation["parameters"]
    )


def test_openapi_schema_names_are_stable(document):
    schemas = document["components"]["schemas"]
    assert set(schemas) == {
        "Answer", "BinarySize", "Bins", "Detection", "DilationMap", "ErrorBody", "Health", "InferInput", "InferOutput",
        "InferParameters", "InferRequest", "InferResponse", "InferenceError", "JsonBody", "Layer", "LayerSampling",
        "LegendEntry", "Model", "ModelConfig", "ModelMetadata", "ModelReady", "Models", "OutputChoices", "Problem",
        "PyramidLevel", "RequestedOutput", "Result", "Sampling", "ServerLive", "ServerMetadata", "ServerReady",
        "TensorConfig", "TensorMetadata", "Worker", "AttentionLayer", "AttentionLevel", "Window",
    }  # fmt: skip
    assert [schema["title"] for schema in schemas.values()] == list(schemas)


def test_openapi_examples_and_responses_match_their_schemas(service, document):
    for path, method, operation in list_operations(document):
        bodies = [*operation["responses"].values(), *filter(None, [operation.get("requestBody")])]
        for media_type in filter(None, (body["content"].get("application/json") for body in bodies)):
            if "example" in media_type:
                check_schema(media_type["example"], media_type["schema"], document)
        example = operation.get("requestBody", {}).get("content", {}).get("application/json", {}).get("example")
        for name, status in (("default", 200), ("other", 404 if "{" in path else 200)):
            response = service.client.request(method, path.format(name=name, version=1), json=example)
            assert response.status_code == status
            check_response(response, operation, document)
        if method == "post":
            check_response(service.client.post(path.format(name="tiny", version=1), content=b"{"), operation, document)


def test_openapi_describes_every_result_field_and_parameter_example(service, document):
    operation = document["paths"]["/v1/detect"]["post"]
    query = {"offsets": True, "dilation": True, "view": "points", "zoom": True, "legend": False}
    for parameter in operation["parameters"]:
        for example in parameter["schema"].get("examples", []):
            check_schema(example, parameter["schema"], document)
            query[parameter["name"]] = example
    full_response = service.detect(make_encoded_image(), **query | {"threshold": 0})
    assert set(full_response.json()["results"][0]) == set(document["components"]["schemas"]["Result"]["properties"])
    two_files = [("file", make_encoded_image()), ("file", ("a.txt", b"text"))]
    other_responses = [
        service.detect(make_encoded_image(), {"Accept": "image/png"}),
        service.detect(make_encoded_image(), depth=9),
    ]
    other_responses += [
        service.detect(files=two_files),
        service.detect(files=two_files, headers={"Accept": "image/png"}),
    ]
    assert [response.status_code for response in other_responses] == [200, 400, 415, 406]
    for response in (full_response, *other_responses):
        check_response(response, operation, document)


def test_openapi_and_docs_list_every_error_code_and_parameter(document):
    paths = [*(ROOT / "service").rglob("*.py"), *(ROOT / "models" / "preprocessing").rglob("*.py")]
    source = "".join(path.read_text() for path in paths)
    class_names = "|".join(cls.__name__ for base in (RequestError, ImageError) for cls in base.__subclasses__())
    # Errors under /v2 have no code, and a disconnected client receives no response.
    raised_codes = set(re.findall(rf'(?:{class_names})(?:\(|,|\.status,)\s*"(\w+)"', source))
    raised_codes -= {"bad_tensor", "not_found", "client_left"}
    assert raised_codes == {code for _, codes in ERRORS_BY_STATUS.values() for code in codes} - {"not_found"}
    manual = (ROOT / "docs" / "api.md").read_text()
    assert [code for code in raised_codes if f"`{code}`" not in manual] == []
    parameters = document["paths"]["/v1/detect"]["post"]["parameters"]
    assert [parameter["name"] for parameter in parameters if f"`{parameter['name']}" not in manual] == []
