"""The files for `ray up` and KubeRay run what exists. Ray is not imported, so nothing is contacted."""

import importlib.metadata
import json
import os
import re
import shlex
from pathlib import Path
from typing import Any

import jsonschema
import pytest
import typer
import yaml

from warmstate.api.cli.serve import serve
from warmstate.api.serving.keys import KEYLESS_PATHS

CHECKOUT = Path(__file__).parents[1]
CONFIGS = [CHECKOUT / "ray_cluster.yaml", *sorted(CHECKOUT.glob("deploy/*.yaml"))]


@pytest.fixture(params=CONFIGS, ids=lambda path: path.name)
def config(request: pytest.FixtureRequest) -> Any:
    return yaml.safe_load(request.param.read_text())


def commands(config: Any) -> list[str]:
    return [command for key, group in config.items() if key.endswith("_commands") for command in group]


def parsed(arguments: str) -> dict[str, Any]:
    app = typer.Typer()
    app.command()(serve)
    return typer.main.get_command(app).make_context("serve", shlex.split(arguments)).params


def test_it_fits_rays_schema(config: Any) -> None:
    schema = importlib.metadata.distribution("ray").locate_file("ray/autoscaler/ray-schema.json")
    jsonschema.validate(config, json.loads(schema.read_text()))


def test_ray_needs_its_token(config: Any) -> None:
    assert config["auth_mode"] == "token"


def test_its_scripts_can_be_run(config: Any) -> None:
    scripts = re.findall(r"~/\.warmstate/source/(\S+)", " ".join(commands(config)))
    assert scripts
    for script in scripts:
        assert os.access(CHECKOUT / script, os.X_OK if script.endswith(".sh") else os.R_OK), script


def test_the_server_knows_its_flags(config: Any) -> None:
    [arguments] = [command.partition("server.sh start ")[2] for command in commands(config) if "server.sh" in command]
    assert parsed(arguments)["data_parallel_size"] > 1
    assert "--api-key" not in arguments


def test_the_kubernetes_manifest_probes_the_server_that_it_starts() -> None:
    cluster, service = yaml.safe_load_all((CHECKOUT / "deploy/kubernetes/kuberay.yaml").read_text())
    [head] = cluster["spec"]["headGroupSpec"]["template"]["spec"]["containers"]
    [workers] = cluster["spec"]["workerGroupSpecs"]
    flags = parsed(head["args"][0].partition("exec warmstate serve ")[2])
    ports = {port["name"]: port["containerPort"] for port in head["ports"]}

    assert flags["host"] == "0.0.0.0"
    assert flags["data_parallel_size"] == workers["replicas"]
    assert ports[service["spec"]["ports"][0]["targetPort"]] == flags["port"]
    for probe in (head["startupProbe"], head["readinessProbe"]):
        assert ports[probe["httpGet"]["port"]] == flags["port"]
        assert probe["httpGet"]["path"] in KEYLESS_PATHS
    assert f"ray=={cluster['spec']['rayVersion']}" in (CHECKOUT / "constraints.txt").read_text().split()
