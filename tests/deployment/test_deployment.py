"""The Compose and Kubernetes files, rendered by docker-compose and kubectl, and a rolling restart behind HAProxy."""

import json
import os
import re
import shutil
import threading
from contextlib import ExitStack, suppress
from importlib.metadata import PackageNotFoundError, requires, version

import httpx
import pytest
import yaml
from packaging.requirements import Requirement

from deformserve.service.settings import Settings
from tests.support.images import make_encoded_image
from tests.support.programs import ROOT, find_free_port, find_program, run_program, spawn_program
from tests.support.server import create_thread_pool, start_cpu_server, wait_until

DEFAULT_SETTINGS = Settings.model_construct()
MAX_REQUEST_SECONDS = DEFAULT_SETTINGS.body_timeout + DEFAULT_SETTINGS.request_timeout


def render_compose_services(*files, directory=ROOT, **variables):
    """Return the services that compose.yaml and the override `files` define, given the environment `variables`."""
    file_options = [f"--file={name}" for name in ("compose.yaml", *files)]
    command = (
        find_program("docker-compose"),
        *file_options,
        "--env-file=/dev/null",
        "--profile=tools",
        "config",
        "--format=json",
    )
    return json.loads(run_program(*command, cwd=directory, env={"HOME": os.environ["HOME"]} | variables))["services"]


def test_compose_publishes_only_on_loopback_and_has_no_password():
    services = render_compose_services()
    assert [name for name, service in services.items() if "profiles" not in service] == [
        "deformserve",
        "grafana",
        "prometheus",
    ]
    ports = [port for service in services.values() for port in service.get("ports", [])]
    assert {(port["host_ip"], port["published"]) for port in ports} == {
        ("127.0.0.1", port) for port in ("8000", "9090", "3000")
    }
    assert services["grafana"]["environment"]["GF_SECURITY_DISABLE_INITIAL_ADMIN_CREATION"] == "true"
    assert "PASSWORD" not in json.dumps(services)
    for service in services.values():
        assert (service["read_only"], "shm_size" in service) == (True, False)
        assert all((ROOT / mount["source"]).is_dir() for mount in service["volumes"] if mount["type"] == "bind")
    minutes, seconds = map(int, re.findall(r"\d+", services["deformserve"]["stop_grace_period"]))
    assert 60 * minutes + seconds > DEFAULT_SETTINGS.drain_delay + MAX_REQUEST_SECONDS


def test_compose_gpu_override_reserves_gpus():
    cpu_services, gpu_services = render_compose_services(), render_compose_services("docker/compose.gpu.yaml")
    for name in ("deformserve", "export"):
        assert [services[name]["build"]["args"]["DEVICE"] for services in (cpu_services, gpu_services)] == [
            "cpu",
            "gpu",
        ]
        assert cpu_services[name]["image"] != gpu_services[name]["image"]
    assert "deploy" not in cpu_services["deformserve"]
    assert gpu_services["deformserve"]["environment"]["DEFORMSERVE_DEVICE"] == "cuda"
    (device,) = gpu_services["deformserve"]["deploy"]["resources"]["reservations"]["devices"]
    assert (device["driver"], device["capabilities"]) == ("nvidia", ["gpu"])


def test_compose_passes_bundle_size_and_api_key(tmp_path):
    settings = {"DEFORMSERVE_SIZE": "800", "DEFORMSERVE_API_KEY": "key"}
    services = render_compose_services(BUNDLES=str(tmp_path), BUNDLE="custom", **settings)
    assert services["deformserve"]["environment"] == {"DEFORMSERVE_BUNDLE": "custom", **settings}
    mounts = [services[name]["volumes"][0] for name in ("deformserve", "export")]
    assert [(mount["source"], mount.get("read_only")) for mount in mounts] == [
        (str(tmp_path), True),
        (str(tmp_path), None),
    ]


@pytest.mark.parametrize("files", [[], ["docker/compose.gpu.yaml"]], ids=["cpu", "gpu"])
@pytest.mark.parametrize(("shell_key", "expected_key"), [(None, "file"), ("", "file"), ("shell", "shell")])
def test_compose_applies_every_setting_in_env_file(tmp_path, files, shell_key, expected_key):
    shutil.copy(ROOT / "compose.yaml", tmp_path)
    shutil.copytree(ROOT / "docker", tmp_path / "docker")
    settings = {f"DEFORMSERVE_{name.upper()}": "file" for name in Settings.model_fields}
    (tmp_path / "deformserve.env").write_text("".join(f"{name}={value}\n" for name, value in settings.items()))
    variables = {} if shell_key is None else {"DEFORMSERVE_API_KEY": shell_key}
    environment = render_compose_services(*files, directory=tmp_path, **variables)["deformserve"]["environment"]
    assert {name: environment[name] for name in settings} == settings | {"DEFORMSERVE_API_KEY": expected_key}


def render_kustomization(directory):
    """Return the Kubernetes objects by their `kind` field."""
    manifests = yaml.safe_load_all(run_program(find_program("kubectl"), "kustomize", directory))
    return {manifest["kind"]: manifest for manifest in manifests}


def test_kubernetes_objects_match_each_other_and_service_settings(service):
    objects = render_kustomization(ROOT / "docker" / "kubernetes")
    deployment, service_spec = objects["Deployment"]["spec"], objects["Service"]["spec"]
    budget = objects["PodDisruptionBudget"]["spec"]
    labels, pod = deployment["template"]["metadata"]["labels"], deployment["template"]["spec"]
    assert labels == deployment["selector"]["matchLabels"] == budget["selector"]["matchLabels"]
    assert labels == service_spec["selector"]
    assert deployment["replicas"] == 2
    (container,) = pod["containers"]
    assert container["resources"]["limits"]["nvidia.com/gpu"] == 1
    assert container["ports"] == [
        {"name": service_spec["ports"][0]["targetPort"], "containerPort": DEFAULT_SETTINGS.http_port}
    ]

    settings = {entry["name"].removeprefix("DEFORMSERVE_").lower(): entry.get("value") for entry in container["env"]}
    assert pod["terminationGracePeriodSeconds"] > Settings(**settings).drain_delay + MAX_REQUEST_SECONDS
    startup_probe = container["startupProbe"]
    assert startup_probe["periodSeconds"] * startup_probe["failureThreshold"] > DEFAULT_SETTINGS.start_timeout
    for probe in ("startupProbe", "readinessProbe", "livenessProbe"):
        assert service.client.get(container[probe]["httpGet"]["path"]).status_code == 200
    metrics_text = service.client.get(deployment["template"]["metadata"]["annotations"]["prometheus.io/path"]).text
    assert "\ndeformserve_queue_depth " in metrics_text


def test_kubernetes_components_configure_cpu_autoscaling_and_monitoring(tmp_path):
    directory = shutil.copytree(ROOT / "docker" / "kubernetes", tmp_path / "kubernetes")
    text = (directory / "kustomization.yaml").read_text()
    (directory / "kustomization.yaml").write_text(re.sub(r"^# (components|  - )", r"\1", text, flags=re.MULTILINE))
    objects = render_kustomization(directory)
    template = objects["Deployment"]["spec"]["template"]
    assert not re.search("nvidia|cuda", json.dumps(template))
    assert objects["PodMonitor"]["spec"]["selector"]["matchLabels"] == template["metadata"]["labels"]
    scaler = objects["ScaledObject"]["spec"]
    assert scaler["scaleTargetRef"]["name"] == objects["Deployment"]["metadata"]["name"]
    assert "replicas" not in objects["Deployment"]["spec"]
    trigger = scaler["triggers"][0]["metadata"]
    assert (httpx.URL(trigger["serverAddress"]).port, trigger["threshold"]) == (9090, "6")
    series = [
        {"series": f'deformserve_queue_depth{{namespace="{namespace}",pod="{depth}"}}', "values": f"{depth}x8"}
        for namespace, depth in (("default", 10), ("default", 30), ("other", 500))
    ]
    query = {"expr": trigger["query"], "eval_time": "1m", "exp_samples": [{"labels": "{}", "value": 40}]}
    case = {"interval": "15s", "input_series": series, "promql_expr_test": [query]}
    (tmp_path / "query.yml").write_text(yaml.safe_dump({"tests": [case]}))
    run_program(find_program("promtool"), "test", "rules", tmp_path / "query.yml")
    rules = yaml.safe_load(run_program(ROOT / "docker" / "kubernetes" / "prometheus-operator" / "rules.sh"))
    assert rules["spec"] == yaml.safe_load((ROOT / "docker" / "prometheus" / "alerts.yml").read_text())


def test_settings_are_all_documented():
    documented_names = re.findall(r"`([A-Z_]+)`", (ROOT / "docs" / "operations.md").read_text())
    assert set(Settings.model_fields) <= set(map(str.lower, documented_names))


def test_gpu_image_library_path_includes_gke_driver_mount():
    gpu_stage = (ROOT / "docker" / "Dockerfile").read_text().split("AS system-gpu")[1].split("\nFROM ")[0]
    assert "/usr/local/nvidia/lib64" in re.search(r"LD_LIBRARY_PATH=(\S+)", gpu_stage)[1].split(":")


def test_installed_cuda_libraries_satisfy_onnx_runtime():
    try:
        requirements = [Requirement(line) for line in requires("onnxruntime-gpu") if line.startswith("nvidia")]
    except PackageNotFoundError:
        pytest.skip("this platform's ONNX Runtime has no CUDA")
    assert {version(requirement.name) in requirement.specifier for requirement in requirements} == {True}


def test_rolling_restart_behind_haproxy_loses_no_request(bundle, tmp_path):
    haproxy, (proxy_port, *ports) = find_program("haproxy"), (find_free_port() for _ in range(3))
    addresses = {
        name: f"127.0.0.1:{port}"
        for name, port in zip(("LISTEN", "FIRST", "SECOND"), (proxy_port, *ports), strict=True)
    }
    stop_event, config = threading.Event(), (ROOT / "docker" / "haproxy.cfg").read_text()
    # HAProxy's retries would hide a replica that closes its port too early.
    (tmp_path / "haproxy.cfg").write_text(config + "    retries 0\n")
    with ExitStack() as stack:
        replicas = [stack.enter_context(start_cpu_server(bundle, http_port=port)) for port in ports]
        stack.enter_context(spawn_program(haproxy, "-db", "-f", tmp_path / "haproxy.cfg", env=addresses))
        client = stack.enter_context(
            httpx.Client(base_url=f"http://127.0.0.1:{proxy_port}", trust_env=False, timeout=60)
        )

        def is_proxy_ready():
            with suppress(httpx.TransportError):
                return client.get("/readyz").is_success

        def send_requests(width):
            image, response_count = make_encoded_image(size=(width, 100)), 0
            while not stop_event.wait(0.02):
                response = client.post("/v1/detect", content=image).raise_for_status().json()
                assert response["results"][0]["width"] == width
                response_count += 1
            return response_count

        wait_until(is_proxy_ready)
        executor = stack.enter_context(create_thread_pool())
        stack.callback(stop_event.set)
        futures = [executor.submit(send_requests, width) for width in range(100, 104)]
        for old_replica, port in zip(replicas, ports, strict=True):
            wait_until(lambda old_replica=old_replica: old_replica.get_metric("images_total") > 20)
            old_replica.process.terminate()
            assert old_replica.process.wait(60) == 0
            new_replica = stack.enter_context(start_cpu_server(bundle, http_port=port))
            wait_until(
                lambda new_replica=new_replica: (
                    new_replica.get_metric("images_total") > 20 or any(future.done() for future in futures)
                )
            )
        stop_event.set()
        print("Responses:", response_count := sum(future.result() for future in futures))
        assert response_count > 80
