"""Ten minutes of faults under mixed load: half with two replicas, and half with the gateway's own Triton.

The clients keep their own count of what met its target, by which the gateway's is judged.
"""

import asyncio
import gzip
import json
import random
import re
import shutil
import subprocess
import tempfile
import time
from collections import Counter
from collections.abc import AsyncIterator, Awaitable, Callable, Iterator
from contextlib import AsyncExitStack, ExitStack, asynccontextmanager, suppress
from pathlib import Path

import aiohttp
import psutil
import uvloop
from aiohttp import web

from benchmarks.rig import ANY_PORTS, HEADWAY, REPOSITORY, RESULTS, Row, Started, repository, started
from control_plane.export.install import export_missing
from control_plane.processes import Child
from control_plane.triton.configs import config_json
from control_plane.triton.metrics import read_page, samples
from control_plane.triton.repository import Repository
from control_plane.triton.server.process import TritonServer
from tests.support.commands import process_of
from tests.support.programs import reserved_ports

SEED, HALF_S, RATE_RPS, HALF_RELOADS = 0, 300, 30, 50
HANG_TIMEOUT_S, GIVE_UP_S, WAIT_S = 6, 1.0, 60
MODEL, LARGE_MODEL = "plain", "chat"
# Clients of `chat` give up after twice its target, and the others send a deadline.
TARGETS_S = {"chat": 0.5, "documents": 2.0, "analytics": 10.0}
BOMB = gzip.compress(bytes(70 * 2**20))
_HANGING = """
import os
execute = TritonPythonModel.execute

def hanging(self, requests):
    while os.path.exists({prefix!r} + str(os.getppid())):
        time.sleep(0.05)
    return execute(self, requests)

TritonPythonModel.execute = hanging
"""
Check = Callable[[], Awaitable[bool]]


class Run:
    def __init__(self, folder: Path, front: Started, session: aiohttp.ClientSession) -> None:
        self.folder, self.front, self.session = folder, front, session
        self.url, self.ended, self.judged = f"http://{front.http_address}", Counter(), Counter()
        self.rows: list[Row] = []
        self.resident_mb: list[int] = []
        self.good_in_a_row = self.faults_of_triton = 0

    async def ask(self, number: int, sla: str, is_bad: bool) -> None:
        tensor = {"name": "z" if is_bad else "x", "datatype": "FP32", "shape": [1, 16], "data": [number] * 16}
        headers = {"x-headway-sla": sla, "x-headway-timeout-ms": str(int(2e3 * TARGETS_S[sla] + 500))}
        began_at, path = time.monotonic(), f"{self.url}/v2/models/{MODEL}/infer"
        try:
            async with (
                asyncio.timeout(GIVE_UP_S if sla == "chat" else WAIT_S),
                self.session.post(path, json={"inputs": [tensor]}, headers=headers) as answer,
            ):
                outcome, body = str(answer.status), await answer.json()
            if outcome == "200" and body["outputs"][0]["data"] != tensor["data"]:
                outcome = "WRONG"
        except TimeoutError:
            outcome = "gave up" if sla == "chat" else "UNANSWERED"
        except aiohttp.ClientError:
            outcome = "BROKEN"
        self.ended[outcome] += 1
        if outcome != "400":
            self.judged[is_met := outcome == "200" and time.monotonic() - began_at <= TARGETS_S[sla]] += 1
            self.good_in_a_row = self.good_in_a_row + 1 if is_met else 0

    async def send_load(self, draw: random.Random, stop: asyncio.Event) -> int:
        sent, due_at = 0, time.monotonic()
        async with asyncio.TaskGroup() as group:
            while not stop.is_set():
                await asyncio.sleep((due_at := due_at + draw.expovariate(RATE_RPS)) - time.monotonic())
                group.create_task(self.ask(sent, draw.choice(list(TARGETS_S)), draw.random() < 0.03))
                sent += 1
        return sent

    async def command(self, *words: str) -> tuple[int, str]:
        process = await asyncio.create_subprocess_exec(
            HEADWAY,
            *words,
            f"--server={self.front.address}",
            stdout=subprocess.PIPE,
            stderr=subprocess.STDOUT,
        )
        said = (await process.communicate())[0].decode()
        return process.returncode or 0, said

    async def status(self) -> str:
        """What `headway status` shows, without the second that starting it takes."""
        async with self.session.get(f"{self.url}/headway/dashboard?since=9e99") as answer:
            figures = await answer.json()
        return json.dumps(figures | {"changes": figures["changes"][:1]})

    @asynccontextmanager
    async def fault(self, name: str, shows_as: str, logged_as: str) -> AsyncIterator[AsyncExitStack]:
        """The fault lasts until it has shown, and is then undone by the stack's callbacks."""
        log, began_at = self.folder / "serve.log", time.monotonic()
        logged_bytes, restarts = log.stat().st_size, json.loads(await self.status())["restarts"]

        async def has_shown() -> bool:
            return bool(
                re.search(shows_as.replace("RESTARTED", f'"restarts": {restarts + 1}'), await self.status())
            )

        async def is_logged() -> bool:
            return logged_as.encode() in log.read_bytes()[logged_bytes:]

        async def is_back() -> bool:
            figures = json.loads(await self.status())
            troubles = [one["trouble"] for one in (*figures["replicas"], *figures["models"])]
            return figures["ready"] and not any(troubles) and self.good_in_a_row >= RATE_RPS

        async with AsyncExitStack() as undo:
            yield undo
            shown_s, logged_s = await asyncio.gather(
                *(_until(check, began_at) for check in (has_shown, is_logged))
            )
        self.good_in_a_row = 0
        back_s = await _until(is_back, began_at)
        self.rows.append({"fault": name, "in_status_s": shown_s, "in_log_s": logged_s, "back_s": back_s})

    def hang(self, triton: psutil.Process) -> Path:
        """Its model hangs for as long as the file exists."""
        (path := self.folder / f"hang-{triton.pid}").touch()
        return path

    async def bad_apply(self) -> None:
        bad = self.folder / "bad.pbtxt"
        bad.write_text(
            (self.folder / f"models/{MODEL}/config.pbtxt").read_text() + 'default_model_filename: "no.py"'
        )
        async with self.fault("bad apply", "no.py is missing", "no.py is missing"):
            assert (await self.command("apply", f"--model={MODEL}", f"--file={bad}"))[0] == 1

    async def full_disk(self) -> None:
        """A limit on the size of the gateway's files fails its writes as a full disk does."""
        config, process = self.folder / f"models/{MODEL}/config.pbtxt", self.front.process
        async with self.fault("full disk", "cannot write", "cannot write") as undo:
            undo.callback(process.rlimit, psutil.RLIMIT_FSIZE, (-1, -1))
            process.rlimit(psutil.RLIMIT_FSIZE, (0, -1))
            assert (await self.command("apply", f"--model={MODEL}", f"--file={config}"))[0] == 1

    async def oversized(self) -> None:
        async def send() -> None:
            path, headers = f"{self.url}/v2/models/{MODEL}/infer", {"content-encoding": "gzip"}
            async with self.session.post(path, data=BOMB, headers=headers) as answer:
                self.ended[f"oversized {answer.status}"] += 1

        await asyncio.gather(*(send() for _ in range(40)))

    async def reloads(self) -> None:
        models = Repository(self.folder / "models")
        for number in range(HALF_RELOADS // 2):
            # A large model's process takes longer to end, which is what could pass for its death.
            name = LARGE_MODEL if number % 5 < 2 and (models.root / LARGE_MODEL).exists() else MODEL
            config, path = models.config(name), f"/v2/repository/models/{name}/load"
            config.parameters["note"].string_value = f"{time.time()} {number}"
            body = {"parameters": {"config": config_json(config)}}
            async with self.session.post(self.url + path, json=body) as answer:
                self.ended[f"reload of {name} {answer.status}"] += 1

    async def through(self, faults: list[Callable[[], Awaitable[None]]], draw: random.Random) -> Row:
        stop, began_at = asyncio.Event(), time.monotonic()
        sending = asyncio.create_task(self.send_load(random.Random(draw.random()), stop))
        faults = [*faults, self.bad_apply, self.full_disk, *[self.oversized, self.reloads] * 2]
        draw.shuffle(faults)
        for turn, fault in enumerate(faults):
            await asyncio.sleep(max(3, began_at + (turn + 0.5) * HALF_S / len(faults) - time.monotonic()))
            self.resident_mb.append(self.front.process.memory_info().rss // 10**6)
            await fault()
        await asyncio.sleep(max(3, began_at + HALF_S - time.monotonic()))
        stop.set()
        sent, counted = await sending, Counter()
        await asyncio.sleep(1)
        for sample in samples(read_page(f"{self.url}/metrics"), "headway_"):
            counted[sample.name, sample.labels.get("met")] += round(sample.value)
        met, missed = (counted["headway_sla_requests_total", met] for met in ("true", "false"))
        return {
            "sent": sent + 80,
            "gateway_counted": counted["headway_requests_total", None],
            "left_open": counted["headway_open_requests", None],
            "ended": dict(sorted(self.ended.items())),
            "clients_attainment": self.judged[True] / self.judged.total(),
            "gateway_attainment": met / (met + missed),
            "restarts": counted["headway_triton_restarts_total", None],
            "restarts_due": self.faults_of_triton,
            "gateway_mb": [*self.resident_mb, self.front.process.memory_info().rss // 10**6],
            "seconds": round(time.monotonic() - began_at),
        }


async def _until(check: Check, since: float) -> float | None:
    while time.monotonic() - since < WAIT_S:
        if await check():
            return round(time.monotonic() - since, 1)
        await asyncio.sleep(0.25)
    return None


async def _two_replicas(
    run: Run, servers: list[TritonServer], pages: dict[str, str], draw: random.Random
) -> Row:
    async def hang() -> None:
        async with run.fault("model hung", "has hung", "answered nothing") as undo:
            undo.callback(run.hang(process_of(draw.choice(servers))).unlink)

    async def freeze() -> None:
        async with run.fault("replica frozen", "it is frozen", "it is frozen") as undo:
            (process := process_of(draw.choice(servers))).suspend()
            undo.callback(process.resume)

    async def kill() -> None:
        def start_again() -> None:
            server.stop(at_once=True)
            server.start()
            server.load(MODEL)

        async with run.fault("replica killed", "not reachable", "not reachable") as undo:
            process_of(server := draw.choice(servers)).kill()
            undo.push_async_callback(asyncio.to_thread, start_again)

    async def break_metrics(how: str) -> None:
        async with run.fault(f"metrics {how}", "metrics cannot be read", "metrics cannot be read") as undo:
            pages["are"] = how
            undo.callback(pages.clear)

    return await run.through(
        [
            hang,
            freeze,
            kill,
            lambda: break_metrics("cut short"),
            lambda: break_metrics("frozen"),
        ],
        draw,
    )


def _stub(triton: psutil.Process) -> psutil.Process:
    """The process of the model that takes the load."""
    return next(one for one in triton.children() if f"/{MODEL}/" in " ".join(one.cmdline()))


async def _own_triton(run: Run, draw: random.Random) -> Row:
    async def harm(name: str, act: Callable[[psutil.Process], object], logged_as: str) -> None:
        run.faults_of_triton += 1
        async with run.fault(name, "RESTARTED", logged_as):
            act(
                next(
                    one for one in run.front.process.children(recursive=True) if one.name() == "tritonserver"
                )
            )

    return await run.through(
        [
            lambda: harm("model hung", run.hang, "answered nothing"),
            lambda: harm("model frozen", lambda triton: _stub(triton).suspend(), "answered nothing"),
            lambda: harm("model killed", lambda triton: _stub(triton).kill(), "has died"),
            lambda: harm("Triton frozen", psutil.Process.suspend, "frozen"),
            lambda: harm("Triton killed", psutil.Process.kill, "has died"),
        ],
        draw,
    )


async def _half(folder: Path, servers: list[TritonServer], draw: random.Random) -> list[Row]:
    pages: dict[str, str] = {}

    async def metrics(request: web.Request) -> web.Response:
        while pages.get("are") == "frozen":
            await asyncio.sleep(0.1)
        with suppress(OSError):
            page = await asyncio.to_thread(read_page, servers[int(request.match_info["number"])].metrics_url)
            return web.Response(text=page[:-9] if pages else page)
        return web.Response(status=502)

    (app := web.Application()).router.add_get("/{number}/metrics", metrics)
    await (runner := web.AppRunner(app)).setup()
    await web.TCPSite(runner, "127.0.0.1", 0).start()
    (settings := folder / "gateway.json").write_text(
        json.dumps({"limits": {"hang_timeout": f"{HANG_TIMEOUT_S}s"}})
    )
    words = [HEADWAY, "serve", f"--repository={folder / 'models'}", f"--config={settings}"]
    words += [f"--state={tempfile.mkdtemp(dir=folder)}"]
    for number, server in enumerate(servers):
        page = f"http://127.0.0.1:{runner.addresses[0][1]}/{number}/metrics"
        words += [f"--triton={server.grpc_address}", f"--triton-metrics={page}"]
    with ExitStack() as stack:
        # Through a pipe, so that the full disk does not take the log with it.
        log = stack.enter_context((folder / "serve.log").open("wb"))
        copier = stack.enter_context(Child(["cat"], stdin=subprocess.PIPE, stdout=log))
        starting = started([*words, *ANY_PORTS], stderr=copier.stdin, process_group=0)
        front = await asyncio.to_thread(stack.enter_context, starting)
        async with aiohttp.ClientSession(connector=aiohttp.TCPConnector(limit=0)) as session:
            run = Run(folder, front, session)
            whole = await (_two_replicas(run, servers, pages, draw) if servers else _own_triton(run, draw))
    await runner.cleanup()
    return [{"replicas": len(servers) or 1} | row for row in (*run.rows, whole)]


def chaos() -> Iterator[Row]:
    shutil.rmtree(folder := RESULTS / "chaos", ignore_errors=True)
    shutil.copytree(repository().root / MODEL, folder / "models" / MODEL)
    with (folder / "models" / MODEL / "1/model.py").open("a") as code:
        code.write(_HANGING.format(prefix=str(folder / "hang-")))
    draw = random.Random(SEED)
    with ExitStack() as stack:
        servers = [
            stack.enter_context(TritonServer(folder / "models", ports=reserved_ports())) for _ in range(2)
        ]
        for server in servers:
            server.load(MODEL)
        yield from uvloop.run(_half(folder, servers, draw))
    export_missing(repository(), [LARGE_MODEL], print)
    shutil.copytree(REPOSITORY / LARGE_MODEL, folder / "models" / LARGE_MODEL)
    yield from uvloop.run(_half(folder, [], draw))
