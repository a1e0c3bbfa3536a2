"""API key authentication, and that no response or log line contains the key."""

import pytest

from tests.support.images import make_encoded_image
from tests.support.server import run_cli, send_request_headers, start_server

API_KEY = "correct-horse"


@pytest.fixture(scope="module")
def protected_service(bundle):
    with start_server(bundle, device="cpu", workers=1, api_key=API_KEY + "\n") as service:
        yield service


@pytest.mark.parametrize("path", ["/v1/detect", "/v1/models", "/v1/unknown", "/%761/models", "/v1/models/"])
@pytest.mark.parametrize("method", ["GET", "POST"])
def test_auth_rejects_v1_request_without_key(protected_service, method, path):
    response = protected_service.client.request(method, path)
    assert (response.status_code, response.headers["www-authenticate"]) == (401, "Bearer")
    assert response.json()["error"]["code"] == "missing_key"


@pytest.mark.parametrize("path", ["/v2", "/v2/models/tiny", "/v2/models/tiny/ready", "/v2/models/tiny/infer"])
def test_auth_rejects_v2_request_in_v2_error_format(protected_service, path):
    response = protected_service.client.get(path)
    assert (response.status_code, "Bearer" in response.json()["error"]) == (401, True)


def test_error_handler_uses_v2_format_for_unknown_v2_route(service):
    response = service.client.get("/v2/unknown")
    assert (response.status_code, response.json()) == (404, {"error": "Not Found"})


@pytest.mark.parametrize(
    ("authorization", "expected_status"),
    [
        (f"Bearer {API_KEY}", 200),
        (f"bearer  {API_KEY}", 200),
        (f"Bearer {API_KEY}x", 401),
        (f"Bearer {API_KEY[:-1]}", 401),
        (f"Basic {API_KEY}", 401),
        (API_KEY, 401),
        ("Bearer", 401),
        ("Bearer é", 401),
    ],
)
def test_auth_accepts_only_exact_bearer_token(protected_service, authorization, expected_status):
    response = protected_service.detect(make_encoded_image(), {"Authorization": authorization.encode()})
    assert response.status_code == expected_status
    assert API_KEY[:-1] not in protected_service.read_log() + protected_service.client.get("/metrics").text


def test_auth_rejects_request_before_reading_body(protected_service):
    with send_request_headers(protected_service, 1000) as connection:
        assert b" 401 " in connection.recv(100)


def test_auth_exempts_health_metrics_and_pages(protected_service):
    for path in ("/healthz", "/readyz", "/metrics", "/", "/docs", "/openapi.json"):
        assert protected_service.client.get(path, follow_redirects=True).status_code == 200, path
    assert protected_service.client.get("/v2/health/ready").status_code != 401


def test_server_sends_no_cors_headers(service):
    headers = {"Origin": "https://example.invalid", "Access-Control-Request-Method": "POST"}
    for response in (
        service.client.options("/v1/detect", headers=headers),
        service.detect(make_encoded_image(), headers),
    ):
        assert not [name for name in response.headers if name.startswith("access-control")]


@pytest.mark.parametrize("api_key", ["sécret", "  "])
def test_serve_rejects_invalid_api_key_without_printing_it(bundle, api_key):
    process = run_cli("serve", bundle, "--port", 0, api_key=api_key)
    assert (process.returncode, "DEFORMSERVE_API_KEY" in process.stderr, "cret" in process.stderr) == (1, True, False)
