"""The Kubernetes manifests: their commands on loopback, and the operator's code and schemas."""

import asyncio
import copy
import http.client
import logging
import sys
from contextlib import ExitStack
from importlib.metadata import distribution
from types import SimpleNamespace

import pytest
import yaml

import distad
from tests.deployments import (
    CONFIGS,
    ENVIRONMENT,
    assert_same_listing,
    find_free_port,
    list_listening_addresses,
    load_example,
    make_certificates,
    mark_opt_in,
    run_server,
    wait_until,
    write_config,
)
from tests.helpers import with_outliers, write_sites

CONFIG_MAP, CLUSTER, *GROUPS = (
    manifest
    for path in sorted((CONFIGS / "kubernetes").glob("*.yaml"))
    for manifest in yaml.safe_load_all(path.read_text())
)
SCHEDULER = CLUSTER["spec"]["scheduler"]


def test_the_scheduler_serves_the_ports_that_the_operator_looks_up():
    (container,) = SCHEDULER["spec"]["containers"]
    container_ports = {port["name"]: port["containerPort"] for port in container["ports"]}
    targets = {p["name"]: container_ports[p["targetPort"]] for p in SCHEDULER["service"]["ports"]}
    assert targets == {"tcp-comm": 8786, "http-dashboard": 8787}
    assert container["args"][-2:] == ["--dashboard-address", ":8787"]


@pytest.fixture(scope="module")
def deployment(tmp_path_factory):
    """Each container's command with the ConfigMap, bound to loopback instead of a pod's address."""
    directory = tmp_path_factory.mktemp("kubernetes")
    make_certificates(directory, "coordinator", "scheduler", "eu", "us")
    ports = {"tcp-comm": find_free_port(), "http-dashboard": find_free_port()}
    address = f"tls://127.0.0.1:{ports['tcp-comm']}"

    def run_container(name, pod, *arguments):
        config = CONFIG_MAP["data"]["dask.yaml"].replace("/tls/", f"{directory}/tls/")
        config = config.replace("cert.pem", f"{name}.pem").replace("key.pem", f"{name}.key")
        (directory / f"{name}.yaml").write_text(config)
        environment = {"DASK_CONFIG": str(directory / f"{name}.yaml")}
        if name != "scheduler":
            environment["DASK_SCHEDULER_ADDRESS"] = address
        replacements = {
            ":8787": f"127.0.0.1:{ports['http-dashboard']}",
            "$(DASK_WORKER_NAME)": name,
        }
        (container,) = pod["containers"]
        words = [replacements.get(word, word) for word in container["command"] + container["args"]]
        command = [sys.executable, "-m", *words, "--host", "127.0.0.1", *arguments]
        log = directory / f"{name}.log"
        return stack.enter_context(run_server(command, log, env=ENVIRONMENT | environment))

    with ExitStack() as stack:
        scheduler = run_container("scheduler", SCHEDULER["spec"], "--port", ports["tcp-comm"])
        wait_until(lambda: len(list_listening_addresses([scheduler.pid])) == 2)
        for site, group in zip(("eu", "us"), GROUPS, strict=True):
            run_container(site, group["spec"]["worker"]["spec"])
        content = load_example("kubernetes.yaml") | {"scheduler-address": address}
        yield write_config(content, directory / "kubernetes.yaml"), ports


@mark_opt_in("kubernetes")
def test_the_containers_run_a_job_and_serve_nothing_over_http(deployment, tmp_path):
    cluster_file, ports = deployment
    rows = with_outliers(3000, 3)
    paths = write_sites(tmp_path, {"eu": rows[:1200], "us": rows[1200:]})
    result = distad.detect(paths, "zscore", top=5, cluster=cluster_file, site_timeout=60)
    assert_same_listing(result.anomalies, distad.detect(paths, "zscore", top=5))
    for route in ("/", "/info/main/logs.html", "/json/identity.json", "/metrics", "/status"):
        connection = http.client.HTTPConnection("127.0.0.1", ports["http-dashboard"])
        connection.request("GET", route)
        assert connection.getresponse().status == 404
        connection.close()


@mark_opt_in("kubernetes")
def test_the_operator_scales_down_within_the_group(deployment, monkeypatch):
    """The operator's own code runs against the scheduler, with the Kubernetes API mocked."""
    import dask
    from dask_kubernetes.operator.controller import controller
    from dask_kubernetes.operator.networking import _get_port

    service_ports = [
        SimpleNamespace(name=port["name"], port=deployment[1][port["name"]])
        for port in SCHEDULER["service"]["ports"]
    ]
    service = SimpleNamespace(
        metadata=SimpleNamespace(name="distad-scheduler"), spec=SimpleNamespace(ports=service_ports)
    )

    async def get_scheduler_address(*_, port_name="tcp-comm", **__):
        return f"tcp://127.0.0.1:{_get_port(service, port_name)}"

    async def list_deployments(*_, label_selector, **__):
        for index in range(2):
            yield SimpleNamespace(name=f"{label_selector['dask.org/workergroup-name']}-{index}")

    monkeypatch.setattr(controller, "get_scheduler_address", get_scheduler_address)
    monkeypatch.setattr(controller.kr8s.asyncio, "get", list_deployments)
    arguments = (1, "distad-scheduler", "distad-eu", "default", logging.getLogger())
    with dask.config.set({"distributed.comm.timeouts.connect": "1s"}):
        assert asyncio.run(controller.retire_workers(*arguments)) == ["distad-eu-1"]


def close_schema(schema):
    """Kubernetes drops a field that a schema does not name; here that is an error."""
    if not isinstance(schema, dict):
        return schema
    is_closed = "properties" in schema and not schema.get("x-kubernetes-preserve-unknown-fields")
    strict = {"additionalProperties": False} if is_closed else {}
    return strict | {key: close_schema(value) for key, value in schema.items()}


@mark_opt_in("kubernetes")
def test_the_manifests_match_the_operator_s_schemas():
    """This needs jsonschema, and dask-kubernetes for the schemas in its wheel."""
    from jsonschema import Draft4Validator

    files = distribution("dask-kubernetes").files
    validators = {}
    for file in (file for file in files if file.match("crds/*.yaml")):
        spec = yaml.safe_load(file.read_text())["spec"]
        for version in spec["versions"]:
            schema = version["schema"]["openAPIV3Schema"]["properties"]["spec"]
            kind = f"{spec['group']}/{version['name']}", spec["names"]["kind"]
            validators[kind] = Draft4Validator(close_schema(schema))
    manifests = copy.deepcopy([CLUSTER, *GROUPS])
    assert [m["kind"] for m in manifests] == ["DaskCluster", "DaskWorkerGroup", "DaskWorkerGroup"]
    for manifest in manifests:
        validator = validators[manifest["apiVersion"], manifest["kind"]]
        validator.validate(manifest["spec"])
        manifest["spec"]["worker"]["spec"]["containers"][0]["imagge"] = "misspelt"
        assert not validator.is_valid(manifest["spec"])
