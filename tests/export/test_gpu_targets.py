"""What can be checked of the GPU targets on a CPU."""

import asyncio
import json
import shutil

import numpy as np
import onnx
import pytest
from tokenizers import Tokenizer, processors

from control_plane.engine.runtimes.onnx_session import open_session
from control_plane.export import precision
from control_plane.export.plans import plan_shapes
from control_plane.gateway.models.chat_template import Conversation
from control_plane.gateway.models.tokenizer import TextCodec
from control_plane.gpus import Gpu, gpus
from control_plane.model_contract.manifest import ONNX_FILE, PLAN_FILE
from control_plane.model_contract.parameters import LlmSettings
from control_plane.operations.rollout.memory_check import estimated_bytes
from control_plane.spec.workload import Workload
from control_plane.triton import plans
from control_plane.triton.configs import config_text, parse_config, set_parameters
from control_plane.triton.metrics import free_memory_bytes
from control_plane.triton.repository import Repository
from control_plane.triton.server import devices
from control_plane.triton.server.launch import supply_missing_backends
from control_plane.triton.server.process import TritonServer
from control_plane.tuning.gpu_watch import GpuUse, gpu_use
from control_plane.tuning.kinds.batcher.settings import configs_with, read_settings
from control_plane.tuning.parts import Parts
from tests.support import models
from tests.support.checkpoints import export_here
from tests.support.clients import eventually, generate, greedy
from tests.support.commands import assert_refused, headway
from tests.support.gateway import serving


def files_in(root):
    return {path: path.stat().st_mtime_ns for path in root.rglob("*")}


@pytest.fixture
def with_gpus(monkeypatch):
    def pretend(name="A100", tensorrt="11.4"):
        for module in (devices, plans):
            monkeypatch.setattr(module, "gpus", lambda: (Gpu(name, "8.0"),) * 2 if name else ())
        monkeypatch.setattr(plans, "tensorrt_version", lambda: tensorrt)
        monkeypatch.setattr(devices, "has_cuda", lambda: True)

    return pretend


@pytest.mark.skipif(bool(gpus()), reason="this machine has a GPU")
def test_without_a_gpu_tensorrt_says_so_in_one_line_and_changes_nothing(tmp_path):
    result = headway("export", "--target", "tensorrt", cwd=tmp_path)
    assert_refused(result, 1, "needs an NVIDIA GPU")
    assert len(result.stderr.splitlines()) == 1
    assert not files_in(tmp_path)


@pytest.mark.parametrize("model", ["embed", "rerank", "resnet"])
def test_the_fp16_graph_answers_alike_and_has_inputs_that_tensorrt_takes(media_repository, tmp_path, model):
    folder = shutil.copytree(media_repository.weights_folder(model), tmp_path / "1")
    assert "is within" in precision.halve(folder, media_repository.manifest(model).max_tokens)
    graph, kinds = onnx.load(folder / ONNX_FILE).graph, onnx.TensorProto
    assert kinds.FLOAT not in {each.data_type for each in graph.initializer if np.prod(each.dims) > 64}
    assert {each.type.tensor_type.elem_type for each in (*graph.input, *graph.output)} <= {
        kinds.INT64,
        kinds.FLOAT,
    }
    assert {each.domain for each in graph.node} == {""}
    onnx.checker.check_model(folder / ONNX_FILE)


def test_the_check_refuses_a_graph_that_answers_otherwise(media_repository):
    folder = media_repository.weights_folder("embed")
    cases = [(feed, -answer) for feed, answer in precision.expected_answers(folder, 32, 2)]
    with pytest.raises(Exception, match="is off by"):
        precision.require_close(open_session(folder / ONNX_FILE), cases, "the plan")


def test_an_fp16_llm_also_runs_on_the_cpu_and_fits_its_cap_to_a_gpu(
    own_repository, tiny_llama, reference, tmp_path
):
    whole = own_repository.manifest("chat").decoder.kv_bytes_per_token
    export_here(own_repository, "chat", tiny_llama, "fp16")
    shape = own_repository.manifest("chat").decoder
    assert shape.kv_bytes_per_token == whole // 2
    with serving(tmp_path, "--repository", own_repository.root, "--model=chat") as gateway:
        answers = [generate(gateway.grpc_address, list(range(5, 45)), greedy(4)).ids for _ in range(2)]
    assert answers == [reference.greedy(list(range(5, 45)), 4)] * 2
    assert (
        LlmSettings.read({}).within(shape, 1023, 11 * 1024 * shape.kv_bytes_per_token).max_running_requests
        == 5
    )


def test_profiles_follow_the_tuned_batch_sizes_and_the_workload(own_repository):
    for name, rows in (("chat", 4), ("documents", 24)):
        config = own_repository.config("embed")
        config.dynamic_batching.preferred_batch_size[:] = [rows]
        own_repository.tuned_path("embed", name).parent.mkdir(exist_ok=True)
        own_repository.tuned_path("embed", name).write_text(config_text(config))
    shapes, most_tokens = (
        plan_shapes(own_repository, "embed", Workload(prompt_tokens=20)),
        own_repository.manifest("embed").max_tokens,
    )
    assert shapes.usual_rows == [4, 24]
    assert shapes.bounds([-1, -1], 24) == [[1, 1], [24, 20], [64, most_tokens]]
    assert shapes.bounds([-1, 3, 8, 8], 4) == [[1, 3, 8, 8], [4, 3, 8, 8], [64, 3, 8, 8]]


def test_configs_follow_the_devices_and_a_stale_plan_is_not_used(own_repository, with_gpus):
    def placement(model, config=None):
        fitted = devices.placed(own_repository, model, config or own_repository.config(model), None)
        assert parse_config(config_text(fitted), model) == fitted
        return devices.describe_placement(fitted)

    with_gpus()
    assert [placement(each) for each in ("chat", "embed", "embed_encoder")] == [
        "python on CPU",
        "python on CPU",
        "onnxruntime on GPU",
    ]
    folder = own_repository.weights_folder("embed")
    (folder / PLAN_FILE).touch()
    record = plans.PlanRecord("fp16", plans.PlanShapes([4, 24], 64, 20, 64), plans.circumstances(folder))
    record.write(folder)
    tuned = devices.placed(own_repository, "embed_encoder", own_repository.config("embed_encoder"), None)
    assert (placement("embed_encoder"), tuned.instance_group[0].profile) == ("tensorrt on GPU", ["0", "1"])
    for change, words in (
        ({"name": "H100"}, "the GPU was A100"),
        ({"tensorrt": "10.16"}, "TensorRT was 11.4"),
    ):
        with_gpus(**change)
        assert words in record.staleness(folder)
        assert placement("embed_encoder", tuned) == "onnxruntime on GPU"
    with_gpus(name=None)
    assert placement("embed_encoder", tuned) == "onnxruntime on CPU"


def test_an_applied_config_without_a_kind_stays_where_the_model_is(own_repository):
    config = own_repository.config("embed_encoder")
    group = 'instance_group [{ kind: KIND_GPU gpus: [1] profile: ["0"] }]'
    loaded = parse_config(f'backend: "tensorrt" max_batch_size: 64 {group}', "loaded")
    fitted = devices.placed_like(config, loaded)
    assert devices.describe_placement(fitted) == "tensorrt on GPU"
    assert (fitted.instance_group[0].gpus, fitted.instance_group[0].profile) == ([1], ["0"])
    config.max_batch_size = 65
    assert devices.describe_placement(devices.placed_like(config, loaded)) == "onnxruntime on GPU"
    config.instance_group[0].kind = config.instance_group[0].KIND_CPU
    assert devices.placed_like(config, loaded) == config


def test_a_second_llm_on_a_gpu_needs_room_for_its_whole_pool_and_the_headroom(tiny_repository):
    config, manifest = tiny_repository.config("chat"), tiny_repository.manifest("chat")
    on_gpu, on_cpu = (estimated_bytes(tiny_repository.root / "chat", config, each) for each in (True, False))
    assert on_gpu - on_cpu >= 64 * manifest.max_tokens * manifest.decoder.kv_bytes_per_token
    page = 'nv_gpu_memory_total_bytes{gpu_uuid="a"} 1000\nnv_gpu_memory_used_bytes{gpu_uuid="a"} 300\n'
    assert (free_memory_bytes(page), free_memory_bytes(page, 0.2)) == ({"gpu": 700}, {"gpu": 500})


def test_served_configs_meet_the_rules_of_tritons_native_onnx_backend(media_repository):
    """It wants every input named, equal to the graph where that is fixed, and outputs exactly equal."""

    def dims(tensor):
        return [size if isinstance(size, int) else -1 for size in tensor.shape]

    with TritonServer(media_repository.root) as server:
        for model in ("embed_encoder", "rerank_encoder", "transcribe_encoder", "resnet"):
            server.load(model)
            config, graph = (
                server.config(model),
                open_session(media_repository.root / model / "1" / ONNX_FILE),
            )
            outputs = {each.name: [-1, *each.dims] for each in config.output}
            assert outputs == {each.name: dims(each) for each in graph.get_outputs()}
            inputs = {each.name: [-1, *each.dims] for each in config.input}
            assert inputs.keys() == {each.name for each in graph.get_inputs()}
            for each in graph.get_inputs():
                assert all(
                    own in (-1, given) for own, given in zip(dims(each), inputs[each.name], strict=True)
                )


def test_only_missing_backends_are_supplied(tmp_path):
    (tmp_path / "tensorrt").mkdir()
    supply_missing_backends(tmp_path)
    assert list(tmp_path.glob("*/*")) == [tmp_path / "onnxruntime/model.py"]


def test_a_chat_prompt_as_text_leaves_out_the_start_that_the_tokenizer_adds(tiny_llama, tmp_path):
    folder = shutil.copytree(tiny_llama, tmp_path / "checkpoint")
    tokenizer = Tokenizer.from_file(str(folder / "tokenizer.json"))
    start = ("<s>", tokenizer.token_to_id("<s>"))
    tokenizer.post_processor = processors.TemplateProcessing(single="<s> $A", special_tokens=[start])
    tokenizer.save(str(folder / "tokenizer.json"))
    text, tokens = asyncio.run(
        TextCodec(folder).chat_prompt(Conversation([{"role": "user", "content": "a bus"}]))
    )
    assert tokenizer.encode(text).ids == tokens


def test_instances_count_on_every_gpu():
    text = 'backend: "onnxruntime" max_batch_size: 8 instance_group [{{ count: 1 kind: KIND_GPU {} }}]'
    parts = Parts(*({"m": parse_config(text.format(each), "m")} for each in ("", "gpus: [0, 1, 2, 3]")))
    assert read_settings(parts).describe()["instance_count"] == 4
    configs = configs_with(parts, read_settings(parts).changed({"instance_count": "8"}), None)
    assert (
        configs["m"].instance_group[0].count,
        read_settings(parts, configs).describe()["instance_count"],
    ) == (2, 8)


def test_gpu_use_is_of_the_fullest_and_the_busiest():
    def page(*gpus):
        names = ("memory_used_bytes", "memory_total_bytes", "utilization")
        return "".join(
            f'nv_gpu_{name}{{gpu_uuid="{n}"}} {value}\n'
            for n, gpu in enumerate(gpus)
            for name, value in zip(names, gpu, strict=True)
        )

    use = gpu_use([page((10, 100, 0.2), (30, 40, 0.0)), page((50, 100, 0.6), (34, 40, 0.1))])
    assert use == GpuUse(34, 40, 0.4) and use.lacks_headroom
    assert gpu_use(["nv_cpu_utilization 0.5\n"]) is None


def test_a_vllm_folder_loads_with_its_tuned_parameters_and_gets_each_class_as_a_priority(
    tmp_path, tiny_llama, monkeypatch
):
    """Real Triton runs the generated folder. A stand-in has the hooks of vLLM's backend."""
    root = tmp_path / "models"
    arguments = ("export", tiny_llama, "--name=large", "--target=vllm", "--repository", root)
    assert headway(*arguments, "--tensor-parallel=4", "--pipeline-parallel=2").returncode == 0
    assert_refused(headway(*arguments), 2, "left alone")
    assert_refused(headway(*arguments, "--name=long", "--max-context-tokens=5000"), 2, "at most 4,096")
    config = Repository(root).config("large")
    assert (config.backend, config.instance_group[0].kind) == ("vllm", config.instance_group[0].KIND_MODEL)
    set_parameters(config, max_num_seqs=48)
    (root / "large/config.pbtxt").write_text(config_text(config))
    (tmp_path / "model.py").write_text(models.VLLM_STAND_IN)
    (tmp_path / "utils").mkdir()
    (tmp_path / "utils/vllm_backend_utils.py").write_text(models.VLLM_UTILS_STAND_IN)
    monkeypatch.setenv("HEADWAY_VLLM_BACKEND", str(tmp_path))
    with serving(tmp_path, "--repository", root) as gateway:
        assert gateway.metric("headway_in_flight_limit_rows", model="large") == 50, gateway.log
        for sla, priority in (("chat", 1), ("analytics", 3)):
            answer = gateway.request(
                "/v2/models/large/generate", {"text_input": "a", "max_tokens": 7}, sla=sla
            )
            seen = json.loads(answer.json()["text_output"])
            assert (seen["priority"], seen["sampling"]) == (priority, {"max_tokens": 7})
        answer = gateway.openai().chat.completions.create(
            model="large", messages=[{"role": "user", "content": "a"}]
        )
        assert json.loads(answer.choices[0].message.content)["sampling"]["max_tokens"] > 10**6
        options = {"logprobs": True, "presence_penalty": 1, "response_format": {"type": "json_object"}}
        answer = gateway.openai().chat.completions.create(
            model="large", messages=[{"role": "user", "content": "a"}], max_tokens=1, **options
        )
        assert json.loads(answer.choices[0].message.content)["sampling"] == {
            "max_tokens": 1,
            "logprobs": 0,
            "presence_penalty": 1,
            "structured_outputs": '{"json": {"type": "object"}}',
        }
        for wrong, status, code, words in (
            ({"prompt": "a", "logit_bias": {"5": 1}}, 400, "invalid", "cannot take logit_bias"),
            ({"prompt": "long"}, 400, "context_length_exceeded", "maximum model length"),
            ({"prompt": "a", "max_tokens": 4096}, 400, "context_length_exceeded", "holds 4096 tokens"),
            ({"prompt": "odd"}, 400, "invalid", "out of vocabulary"),
            ({"prompt": "bug"}, 500, "failed", "a bug"),
        ):
            error = gateway.request("/v1/completions", {"model": "large"} | wrong)
            assert (error.status, error.json()["error"]["code"]) == (status, code)
            assert words in error.json()["error"]["message"]
        error = gateway.request("/v2/models/large/generate", {"text_input": "a", "temperature": -1})
        assert error.status == 400 and "must be non-negative" in error.json()["error"]
        assert gateway.request("/v2/models/large/generate", {"text_input": "crash"}).status == 503
        eventually(lambda: "has died; starting it again" in gateway.log)
    assert (
        seen["engine"].items()
        >= {
            "tensor_parallel_size": 4,
            "pipeline_parallel_size": 2,
            "max_num_seqs": 48,
            "max_model_len": 4096,
        }.items()
    )
