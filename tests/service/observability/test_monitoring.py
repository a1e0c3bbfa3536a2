"""The metrics, the alerts and the dashboard, with a real Prometheus."""

import json
import math
import re
from contextlib import suppress

import httpx
import numpy as np
import pytest
import torch
import yaml

from deformserve.service.messages import BatchStats
from deformserve.service.observability.gpu_metrics import GpuCollector
from deformserve.service.observability.metrics import Metrics
from tests.support.images import encode_image, make_encoded_image, make_image
from tests.support.programs import ROOT, find_free_port, find_program, run_program, spawn_program
from tests.support.server import start_cpu_server, wait_until
from tests.support.tiny import build_tiny_detector

CONFIG_PATH = ROOT / "docker" / "prometheus" / "prometheus.yml"
ALERTS_PATH = CONFIG_PATH.with_name("alerts.yml")
DASHBOARD_PATH = ROOT / "docker" / "grafana" / "dashboards" / "deformserve.json"
DASHBOARD_QUERIES = [
    target["expr"] for panel in json.loads(DASHBOARD_PATH.read_text())["panels"] for target in panel.get("targets", [])
]


def test_prometheus_config_metrics_and_alert_rules_pass_promtool(service):
    promtool, rule_tests = find_program("promtool"), ROOT / "tests/service/observability/alerts.yml"
    run_program(promtool, "check", "config", CONFIG_PATH)
    run_program(promtool, "test", "rules", rule_tests)
    assert set(re.findall(r"alert: (\w+)", ALERTS_PATH.read_text())) == set(
        re.findall(r"alertname: (\w+)", rule_tests.read_text())
    )
    service.detect_one(make_encoded_image(), overlay=True)
    run_program(promtool, "check", "metrics", input=service.client.get("/metrics").text)


def test_metrics_include_all_referenced_names_and_are_documented(service):
    names = set(re.findall(r"# TYPE deformserve_(\w+)", service.client.get("/metrics").text))
    names |= {family.name.removeprefix("deformserve_") for family in GpuCollector({}).collect()}
    texts = [path.read_text() for path in (ALERTS_PATH, DASHBOARD_PATH, *ROOT.glob("docker/kubernetes/*.yaml"))]
    assert set(re.findall(r"deformserve_(\w+?)(?:_bucket|_sum|_count)?\b", "".join(texts))) <= names
    assert names <= set(re.findall(r"`(\w+)`", (ROOT / "docs" / "monitoring.md").read_text()))


def test_dashboard_queries_return_data_under_load(bundle, tmp_path):
    with start_cpu_server(bundle) as service:
        config, address = yaml.safe_load(CONFIG_PATH.read_text()), f"127.0.0.1:{find_free_port()}"
        config["scrape_configs"][0]["static_configs"][0]["targets"] = [service.url.removeprefix("http://")]
        config |= {"global": {"scrape_interval": "1s", "evaluation_interval": "1s"}, "rule_files": [str(ALERTS_PATH)]}
        (tmp_path / "prometheus.yml").write_text(yaml.safe_dump(config))
        options = "--config.file=prometheus.yml", "--storage.tsdb.path=data", f"--web.listen-address={address}"
        with (
            spawn_program(find_program("prometheus"), *options, cwd=tmp_path),
            httpx.Client(base_url=f"http://{address}", trust_env=False, timeout=60) as prometheus,
        ):

            def query_values(query):
                query = query.replace("$__rate_interval", "1m").replace("$instance", ".*")
                response = prometheus.get("/api/v1/query", params={"query": query}).raise_for_status().json()
                return [float(series["value"][1]) for series in response["data"]["result"]]

            def is_prometheus_ready():
                with suppress(httpx.TransportError):
                    return prometheus.get("/-/ready").is_success

            def send_requests_and_check_queries():
                for seed in range(5):
                    service.detect_one(make_encoded_image(seed), overlay=seed == 0)
                service.detect(b"no image")
                return all(
                    (values := query_values(query)) and all(map(math.isfinite, values)) for query in non_gpu_queries
                )

            non_gpu_queries = [query for query in DASHBOARD_QUERIES if "_gpu_" not in query]
            wait_until(is_prometheus_ready)
            wait_until(send_requests_and_check_queries, 60)
            assert [query_values(query) for query in DASHBOARD_QUERIES if query not in non_gpu_queries] == [[], []]
            wait_until(lambda: query_values("deformserve_images_total") == [service.get_metric("images_total")])
            (group,) = prometheus.get("/api/v1/rules").json()["data"]["groups"]
            assert {(rule["health"], rule["state"] == "firing") for rule in group["rules"]} == {("ok", False)}


def test_drift_histograms_match_eager_scores_and_offsets(bundle):
    image, detector = make_image(size=(128, 72)), build_tiny_detector()
    pixels = torch.zeros(1, 96, 128, 3, dtype=torch.uint8)
    pixels[0, :72] = torch.from_numpy(np.array(image))
    _, scores, *_, offsets, _ = detector(pixels, torch.tensor([[72, 128]]))
    stride = detector.output_schema.layers[-1].output_field.stride
    offset_norms = offsets[0, :, : 72 // stride].unflatten(0, (9, 2)).norm(dim=1)
    with start_cpu_server(bundle, precision="fp32") as service:
        assert service.detect_one(encode_image(image), threshold=1)["detections"] == []
        assert service.get_metric("best_score_sum") == pytest.approx(scores.max().item(), abs=1e-3)
        assert service.get_metric("offset_cells_sum") == pytest.approx(offset_norms.mean().item(), abs=1e-3)
        service.detect(files=[("file", make_encoded_image())] * 100)
        assert service.get_metric("best_score_count") == 101
        assert service.get_metric("offset_cells_count") < 20


def test_drift_histograms_ignore_non_finite_values():
    (metrics := Metrics()).observe_batch(BatchStats([0.5, math.nan], math.inf))
    sums = [metrics.registry.get_sample_value(f"deformserve_{name}_sum") for name in ("best_score", "offset_cells")]
    assert sums == [0.5, 0]
