import asyncio
import json
import resource
import shutil
from concurrent.futures import ThreadPoolExecutor
from unittest import mock

import pytest

from control_plane.gateway.upstreams.triton_models import model_info
from control_plane.operations.rollout.reconcile import Reconciler
from control_plane.triton.configs import config_text, parameter, parse_config, read_config, set_parameters
from control_plane.triton.history import History, Release
from control_plane.triton.repository import Repository
from tests.support import models
from tests.support.clients import Stream, chat_inputs, eventually, greedy
from tests.support.commands import assert_refused, headway
from tests.support.gateway import serving


def write_config(root, model, name, **values):
    config = Repository(root).config(model)
    set_parameters(config, **values)
    (path := root / model / "configs" / f"{name}.pbtxt").parent.mkdir(exist_ok=True)
    path.write_text(config_text(config))
    return path


def ask(gateway, command, *arguments, model="sleeper"):
    return headway(command, "--model", model, "--server", gateway.grpc_address, *arguments)


def notes(servers, model="sleeper"):
    return [parameter(each.config(model), "note") for each in servers]


@pytest.fixture
def gateway(in_front_of, pair):
    with in_front_of(pair, {"limits": {"probation": "5s"}}) as started:
        yield started


def test_a_good_config_reaches_every_replica_under_load_and_rollback_undoes_it(gateway, pair, root, traffic):
    assert_refused(ask(gateway, "rollback"), 1, "no earlier config")
    write_config(root, "sleeper", "chat", note="new")
    with traffic(gateway) as statuses:
        applied = ask(gateway, "apply", "--sla", "chat", "--json")
        assert json.loads(applied.stdout)["outcome"] == "kept"
        assert "a second copy needs about" in applied.stderr
        assert notes(pair) == ["new", "new"]
        status = ask(gateway, "status").stdout
        assert "config: chat" in status and "apply: chat: kept (100.0% of" in status
        assert ask(gateway, "rollback").returncode == 0
    assert notes(pair) == ["", ""]
    assert set(statuses) == {200}


def test_a_config_that_fails_requests_is_rolled_back_and_never_leaves_the_first_replica(
    gateway, pair, root, traffic
):
    bad = write_config(root, "sleeper", "bad", note="bad", fails="always")
    with traffic(gateway):
        result = ask(gateway, "apply", "--file", bad, "--probation", "5m")
    assert_refused(result, 3, "rolled back", "on the other replicas")
    assert result.stderr.count("loading bad") == 1
    assert notes(pair) == ["", ""]


def test_a_config_that_kills_the_model_is_not_hidden_by_retries(
    in_front_of, pair, start_replica, root, traffic
):
    with start_replica(["sleeper"]) as first, in_front_of([first, pair[0]]) as gateway:
        deadly = write_config(root, "sleeper", "deadly", note="deadly", dies="at once")
        with traffic(gateway) as statuses:
            assert_refused(ask(gateway, "apply", "--file", deadly, "--probation", "5m"), 3, "died or hung")
        assert notes([first, pair[0]]) == ["", ""]
    assert set(statuses) == {200}


def test_an_apply_that_is_not_kept_pins_nothing_and_goes_back_to_what_was_running(
    in_front_of, pair, root, tmp_path
):
    broken = write_config(root, "sleeper", "broken", delay="soon")
    with in_front_of(pair[:1], state=tmp_path) as gateway:
        assert ask(gateway, "apply", "--file", broken).returncode == 1
        assert not History(tmp_path).active
        assert ask(gateway, "apply", "--version", 7).returncode == 1
        assert History(tmp_path).active
        pair[0].load("sleeper", read_config(write_config(root, "sleeper", "own", note="by hand")))
        assert ask(gateway, "apply", "--file", broken).returncode == 1
        assert notes(pair[:1]) == ["by hand"]
    pair[0].load("sleeper", Repository(root).config("sleeper"))


def test_a_replica_that_is_lost_in_a_rollback_gets_the_config_when_it_is_back_without_the_model(
    in_front_of, start_replica, root
):
    with (
        start_replica(["sleeper"]) as first,
        start_replica(["sleeper"]) as second,
        in_front_of([first, second]) as gateway,
        ThreadPoolExecutor() as pool,
    ):
        for name, delay in (("good", "1"), ("bad", "0")):
            path = write_config(root, "sleeper", name, note=name, delay=delay)
            assert ask(gateway, "apply", "--file", path, "--probation", "0.1s").returncode == 0
        going_back = pool.submit(ask, gateway, "rollback")
        eventually(lambda: notes([first]) == ["good"])
        second.stop(at_once=True)
        assert "restored" in going_back.result().stdout
        assert notes([first]) == ["good"]
        eventually(lambda: "gets no more requests" in gateway.log)
        with start_replica([], second.ports) as again:
            eventually(lambda: "came without it" in gateway.log)
            assert notes([again]) == ["good"]
        write_config(root, "sleeper", "patient", note="tuned since")
        eventually(lambda: gateway.log.count("gets no more requests") == 2)
        with start_replica(["sleeper"], second.ports) as again:
            eventually(lambda: "superseded" in gateway.log)
            assert notes([again]) == [""]


def test_a_model_that_is_reloaded_by_hand_is_left_so_until_its_replica_restarts():
    def due():
        return bool(asyncio.run(reconciler.due({"m": release})))

    replica = mock.Mock(joins=1, models={"m": model_info("m", parse_config("", "m"), ("1",))})
    release, loaded = Release("applied", {"m": ""}, "id"), replica.models
    reconciler = Reconciler(mock.Mock(replicas=[replica], up=[replica]), frozenset())
    assert due()
    reconciler.settle(replica, "m", release)
    for replica.models in ({}, loaded):
        assert not due()
    replica.joins += 1
    assert due()


def test_the_latest_config_of_an_encoder_is_in_every_active_release_that_holds_it(tmp_path):
    def text(rows):
        return f'max_batch_size: {rows} parameters {{ key: "applied_as" value {{ string_value: "{rows}" }} }}'

    history = History(tmp_path)
    history.set_releases("embed", [Release("tuned", {"encoder": text(1), "embed": text(1)}, "1")], "")
    history.set_releases("encoder", [Release("alone", {"encoder": text(2)}, "2")], "")
    assert history.active["embed"] == Release("tuned", {"encoder": text(2), "embed": text(1)}, "1")
    history.set_releases("embed", [Release("again", {"encoder": text(3), "embed": text(3)}, "3")], "")
    assert History(tmp_path).active["encoder"] == Release("again", {"encoder": text(3)}, "3")


def test_what_cannot_load_or_fit_changes_nothing(gateway, pair, root):
    assert_refused(
        ask(gateway, "apply", "--file", write_config(root, "sleeper", "broken", delay="soon")),
        1,
        "failed to load",
        "soon",
    )
    huge = write_config(root, "chat", "huge", kv_cache_size="900000GB")
    assert_refused(ask(gateway, "apply", "--file", huge, model="chat"), 1, "refused", "MB free")
    assert_refused(ask(gateway, "apply", "--sla", "documents"), 2, "documents.pbtxt", "tune")
    assert gateway.request("/v2/models/sleeper/generate", {"seconds": 0.0}).status == 200
    assert [each.versions("sleeper") for each in pair] == [["1"], ["1"]]


def test_rollback_calls_off_a_probation_and_only_one_rollout_runs_at_a_time(gateway, pair, root):
    path = write_config(root, "sleeper", "waiting", note="waiting")
    with ThreadPoolExecutor() as pool:
        applying = pool.submit(ask, gateway, "apply", "--file", path, "--probation", "5m")
        eventually(lambda: "waiting" in notes(pair))
        assert_refused(ask(gateway, "apply", "--file", path), 1, "under way")
        assert "a rollback was asked for" in ask(gateway, "rollback").stdout
        assert_refused(applying.result(), 1, "called off")
    assert notes(pair) == ["", ""]


def test_streams_in_flight_finish(in_front_of, pair, root):
    path = write_config(root, "chat", "wider", note="wider")
    with in_front_of(pair[:1]) as gateway, ThreadPoolExecutor() as pool:
        applying, answers = (
            pool.submit(ask, gateway, "apply", "--file", path, "--probation", "0.1s", model="chat"),
            [],
        )
        while not applying.done():
            streams = [Stream(gateway.grpc_address, chat_inputs([5, 6], greedy(200))) for _ in range(2)]
            answers += [each.finish() for each in streams]
    assert applying.result().returncode == 0
    assert {(each.error, len(each.ids)) for each in answers} == {(None, 200)}


def test_a_replica_that_restarts_gets_the_active_config_from_a_gateway_that_also_restarted(
    in_front_of, start_replica, root, tmp_path
):
    with start_replica(["sleeper"]) as first, in_front_of([first], state=tmp_path) as gateway:
        path = write_config(root, "sleeper", "lasting", note="lasting")
        assert ask(gateway, "apply", "--file", path, "--probation", "0.1s").returncode == 0
    with start_replica(["sleeper"]) as second, in_front_of([second], state=tmp_path) as gateway:
        eventually(lambda: "restored" in gateway.log)
        assert notes([second]) == ["lasting"]
        changes = json.loads(ask(gateway, "status", "--json").stdout)["changes"]
    assert [(each["kind"], each["outcome"]) for each in changes] == [
        ("restore", "restored"),
        ("apply", "kept"),
    ]


def test_with_its_own_triton_a_rolled_back_version_stays_out_until_the_config_on_disk_changes(tmp_path):
    models.add_python_model(root := tmp_path / "models", "sleeper", models.CONFIGURABLE)

    def versions(gateway):
        return gateway.request("/v2/models/sleeper").json()["versions"]

    with serving(tmp_path, "--repository", root) as gateway:
        shutil.copytree(root / "sleeper/1", root / "sleeper/2")
        assert ask(gateway, "apply", "--version", 2, "--probation", "0.1s").returncode == 0
        assert versions(gateway) == ["2"]
        assert ask(gateway, "rollback").returncode == 0
        assert versions(gateway) == ["1"]
    with serving(tmp_path, "--repository", root) as gateway:
        assert versions(gateway) == ["1"]
    write_config(root, "sleeper", "patient", note="tuned since")
    with serving(tmp_path, "--repository", root) as gateway:
        assert versions(gateway) == ["2"]
        assert "superseded" in gateway.log
    (root / ".headway/history.json").write_text('{"format": 1, "releases": [')
    result = headway("serve", "--repository", root, "--http-port=0", "--grpc-port=0")
    assert_refused(result, 1, "history.json is damaged")


def test_a_config_whose_file_is_missing_never_reaches_triton(in_front_of, start_replica, root, tmp_path):
    (bad := tmp_path / "bad.pbtxt").write_text(
        (root / "sleeper/config.pbtxt").read_text() + 'default_model_filename: "missing.py"'
    )
    (empty := tmp_path / "empty.pbtxt").write_text("# nothing\n")
    with start_replica(["sleeper"]) as server:
        with in_front_of([server]) as gateway:
            assert_refused(ask(gateway, "apply", "--file", bad), 1, "sleeper/1/missing.py is missing")
            assert_refused(ask(gateway, "apply", "--file", empty), 2, "is empty")
        with serving(tmp_path, f"--triton={server.grpc_address}") as blind:
            assert_refused(ask(blind, "apply", "--file", bad), 1, "refused", "--repository")
        assert server.healthy


def test_what_cannot_be_stored_does_not_stay_in_force(in_front_of, start_replica, root, tmp_path):
    state, gate = tmp_path / "state", tmp_path / "gate"
    first = write_config(root, "sleeper", "first", note="first")
    second = write_config(root, "sleeper", "second", note="second", waits_for=gate)
    with (
        start_replica(["sleeper"]) as server,
        in_front_of([server], state=state) as gateway,
        ThreadPoolExecutor() as pool,
    ):
        assert ask(gateway, "apply", "--file", first, "--probation", "1ms").returncode == 0
        assert "note from none to first" in ask(gateway, "status").stdout
        applying = pool.submit(ask, gateway, "apply", "--file", second, "--probation", "1ms")
        eventually(gate.with_suffix(".began").exists)
        # Its writes now fail as they do on a full disk.
        resource.prlimit(gateway.process.pid, resource.RLIMIT_FSIZE, (0, 0))
        gate.touch()
        assert_refused(applying.result(), 1, "cannot write")
        assert_refused(ask(gateway, "rollback"), 1, "cannot write")
        assert "warning: cannot write" in ask(gateway, "status").stdout
        assert (notes([server]), History(state).active["sleeper"].name) == (["first"], "first")
