"""The Helm chart, linted, rendered, and put to a real API server."""

import json
import secrets
import ssl
import subprocess
import urllib.error
import urllib.request
from contextlib import ExitStack

import pytest
import yaml

from control_plane.processes import Child
from control_plane.spec.gateway import load_gateway
from tests.support.certificates import make_certificate
from tests.support.clients import eventually
from tests.support.monitoring import DOCKER
from tests.support.programs import program, reserved_port
from tests.support.usage import parse_command

EVERYTHING = "modelsClaim=models,triton.tlsSecret=inner,gateway.tlsSecret=outer,autoscaling.enabled=true"
ONLY_VLLM = (
    "triton.enabled=false,urls={http://vllm:8000/v1},autoscaling.enabled=true,autoscaling.deployment=vllm"
)
VARIANTS = [
    "sla=chat",
    EVERYTHING,
    ONLY_VLLM,
    "triton.gpus=0,valkey.enabled=false,networkPolicy.enabled=false",
]


def helm(*arguments):
    return subprocess.check_output([program("helm"), *arguments, DOCKER / "chart"], text=True)


def rendered(values):
    return list(filter(None, yaml.safe_load_all(helm("template", "--set", values, "shop"))))


@pytest.fixture(scope="module")
def api(tmp_path_factory):
    folder, token = tmp_path_factory.mktemp("kubernetes"), secrets.token_hex(8)
    clients, peers, port = (reserved_port() for _ in range(3))
    certificate, key = make_certificate(folder, "127.0.0.1")
    (folder / "tokens.csv").write_text(f"{token},admin,1,system:masters\n")
    etcd = {
        "data-dir": folder / "etcd",
        "listen-peer-urls": f"http://127.0.0.1:{peers}",
        "unsafe-no-fsync": "true",
    }
    etcd |= dict.fromkeys(("listen-client-urls", "advertise-client-urls"), f"http://127.0.0.1:{clients}")
    server = {
        "etcd-servers": f"http://127.0.0.1:{clients}",
        "bind-address": "127.0.0.1",
        "advertise-address": "127.0.0.1",
        "endpoint-reconciler-type": "none",
        "secure-port": port,
        "tls-cert-file": certificate,
        "tls-private-key-file": key,
        "token-auth-file": folder / "tokens.csv",
        "service-account-issuer": "https://127.0.0.1",
        "service-account-key-file": key,
        "service-account-signing-key-file": key,
        "service-cluster-ip-range": "10.0.0.0/24",
    }
    https = urllib.request.HTTPSHandler(context=ssl.create_default_context(cafile=certificate))
    opener = urllib.request.build_opener(urllib.request.ProxyHandler({}), https)

    def ask(path, body=None):
        headers = {"authorization": f"Bearer {token}", "content-type": "application/json"}
        request = urllib.request.Request(
            f"https://127.0.0.1:{port}{path}", body and json.dumps(body).encode(), headers
        )
        try:
            with opener.open(request, timeout=60) as answer:
                return answer.status, answer.headers.get_all("warning", [])
        except urllib.error.HTTPError as error:
            return error.code, [error.read().decode()]
        except OSError as error:
            return 0, [str(error)]

    with ExitStack() as stack:
        for name, flags in (("etcd", etcd), ("kube-apiserver", server)):
            stack.enter_context(
                Child([program(name), *(f"--{flag}={value}" for flag, value in flags.items())])
            )
        eventually(lambda: ask("/readyz")[0] == 200, 180)
        labels = {"pod-security.kubernetes.io/warn": "restricted"}
        assert ask("/api/v1/namespaces", {"metadata": {"name": "shop", "labels": labels}})[0] == 201
        yield ask


def create(api, each):
    root = "/api/v1" if each["apiVersion"] == "v1" else f"/apis/{each['apiVersion']}"
    plural = each["kind"].lower().replace("policy", "policie") + "s"
    return api(f"{root}/namespaces/shop/{plural}?dryRun=All&fieldValidation=Strict", each)


@pytest.mark.parametrize("values", VARIANTS)
def test_a_real_api_server_accepts_it_under_the_restricted_standard(api, values):
    assert "0 chart(s) failed" in helm("lint", "--strict", "--set", values)
    objects = rendered(values)
    assert [create(api, each) for each in objects] == [(201, [])] * len(objects)


def test_the_api_server_would_have_caught_a_wrong_field(api):
    service = next(each for each in rendered(VARIANTS[0]) if each["kind"] == "Service")
    service["spec"]["clusterIp"] = "None"
    assert create(api, service)[0] == 400


def test_its_commands_and_settings_are_ones_that_headway_takes(tmp_path, monkeypatch):
    named = {(each["kind"], each["metadata"]["name"]): each for each in rendered(EVERYTHING)}
    triton, gateway = (
        named["Deployment", f"shop-{each}"]["spec"]["template"]["spec"]["containers"][0]
        for each in ("triton", "gateway")
    )
    assert parse_command(*triton["args"])["tls_name"] == "shop-triton"
    assert triton["resources"]["limits"] == {"nvidia.com/gpu": 1}
    assert list(parse_command(*gateway["args"])["triton"]) == ["grpcs://shop-triton:8001"]
    assert named["Service", "shop-triton"]["spec"]["clusterIP"] == "None"
    (path := tmp_path / "gateway.json").write_text(named["ConfigMap", "shop-gateway"]["data"]["gateway.json"])
    monkeypatch.setenv("HEADWAY_ADMIN_KEY", "admin")
    monkeypatch.setenv("HEADWAY_KEY", "tenant")
    assert load_gateway(path, []).file.redis.get_secret_value() == "redis://shop-valkey:6379"


def test_gateways_outlast_triton_keep_their_metrics_private_and_scale_only_their_own_release():
    named = {(each["kind"], each["metadata"]["name"]): each for each in rendered(EVERYTHING)}
    gateway = named["Deployment", "shop-gateway"]["spec"]["template"]["spec"]["containers"][0]
    assert gateway["readinessProbe"]["httpGet"]["path"] == "/v2/health/live"
    assert '"metrics_access":"metrics_port"' in named["ConfigMap", "shop-gateway"]["data"]["gateway.json"]
    assert [port["port"] for port in named["Service", "shop-gateway"]["spec"]["ports"]] == [8000, 8001]
    (metric,) = named["HorizontalPodAutoscaler", "shop-triton"]["spec"]["metrics"]
    assert metric["external"]["metric"]["selector"] == {"matchLabels": {"app_kubernetes_io_instance": "shop"}}


def test_it_can_front_servers_that_it_does_not_deploy():
    objects = {
        (each["kind"], each["metadata"]["name"]): each["spec"]
        for each in rendered(ONLY_VLLM)
        if "spec" in each
    }
    assert {name for kind, name in objects if kind == "Deployment"} == {"shop-gateway", "shop-valkey"}
    arguments = objects["Deployment", "shop-gateway"]["template"]["spec"]["containers"][0]["args"]
    assert "--url=http://vllm:8000/v1" in arguments and "--triton" not in " ".join(arguments)
    assert objects["HorizontalPodAutoscaler", "shop-triton"]["scaleTargetRef"]["name"] == "vllm"
    with pytest.raises(subprocess.CalledProcessError):
        rendered("triton.enabled=false")
