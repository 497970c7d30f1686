"""`headway serve`, run as a user would."""

import http.client
import json
import threading
import urllib.error
import urllib.request
from contextlib import closing, contextmanager
from types import SimpleNamespace

import openai
import tritonclient.grpc
import tritonclient.http
from prometheus_client.parser import text_string_to_metric_families

from control_plane.files import write_atomically
from tests.support.commands import descendants, read_until, start, wait_until_gone


class Gateway:
    def __init__(self, process, folder):
        self.process, self.folder = process, folder
        self.log = read_until(process, " on http://")
        addresses = json.loads((folder / "ready.json").read_text())
        self.grpc_address, self.http_address = addresses["grpc"], addresses["http"]
        self.ports = SimpleNamespace(**{name: int(at.rpartition(":")[2]) for name, at in addresses.items()})
        threading.Thread(target=self._keep_log, daemon=True).start()

    def _keep_log(self):
        for line in self.process.stderr:
            self.log += line

    def grpc(self):
        return tritonclient.grpc.InferenceServerClient(self.grpc_address)

    def http(self):
        return tritonclient.http.InferenceServerClient(self.http_address)

    def openai(self, key="none"):
        return openai.OpenAI(base_url=f"http://{self.http_address}/v1", api_key=key, max_retries=0)

    def request(self, path, body=None, **headers):
        return fetch(f"http://{self.http_address}{path}", body, **headers)

    @contextmanager
    def begin(self, path, body, **headers):
        """Sends a request, and hangs up when the block ends."""
        with closing(http.client.HTTPConnection(self.http_address, timeout=120)) as connection:
            connection.request("POST", path, json.dumps(body), headers)
            yield connection

    def write_settings(self, text):
        write_atomically(self.folder / "gateway.json", text)

    def samples(self):
        page = self.request("/metrics").body.decode()
        return [sample for family in text_string_to_metric_families(page) for sample in family.samples]

    def labels_by_metric(self):
        return {each.name: set(each.labels) for each in self.samples()}

    def metric(self, name, **labels):
        return sum(
            each.value
            for each in self.samples()
            if each.name == name and labels.items() <= each.labels.items()
        )


class Answer:
    def __init__(self, response):
        with response:
            self.status, self.headers, self.body = response.status, response.headers, response.read()

    def __bool__(self):
        raise TypeError("a refusal is an answer too: test its status")

    def json(self):
        return json.loads(self.body)


def fetch(url, body=None, key=None, sla=None, **headers):
    headers = {name.replace("_", "-"): str(value) for name, value in headers.items()}
    headers |= {"authorization": f"Bearer {key}"} if key else {}
    headers |= {"x-headway-sla": sla} if sla else {}
    data = body if body is None or isinstance(body, bytes) else json.dumps(body).encode()
    try:
        return Answer(urllib.request.urlopen(urllib.request.Request(url, data, headers), timeout=120))
    except urllib.error.HTTPError as error:
        return Answer(error)


@contextmanager
def serving(folder, *arguments, config=None, **process_options):
    """Unless a test says otherwise, its class has a target that no machine is too slow for."""
    (folder / "patient.yaml").write_text("ttft: 10m\ntpot: 10m\nlatency: 10m\n")
    options = ["--http-port=0", "--grpc-port=0", "--ready-file=ready.json"]
    options += [] if "--sla" in arguments else ["--sla", "patient.yaml"]
    if config:
        (folder / "gateway.json").write_text(json.dumps(config))
        options += ["--config", "gateway.json"]
    process = start("serve", *arguments, *options, cwd=folder, **process_options)
    try:
        yield Gateway(process, folder)
    finally:
        children = descendants(process) if process.poll() is None else []
        process.kill()
        process.wait()
        wait_until_gone(children)


def waiting_in_triton(backend, model="holder"):
    lines = fetch(backend.metrics_url).body.decode().splitlines()
    wanted = f'nv_inference_pending_request_count{{model="{model}"'
    return next(int(line.split()[-1]) for line in lines if line.startswith(wanted))
