import json
import shutil
import signal

import numpy as np
import pytest
import transformers

from control_plane.errors import BadInput, HeadwayError
from control_plane.export import worker
from control_plane.export.graph import GraphWriter
from control_plane.model_contract.manifest import Manifest
from control_plane.triton.server.process import TritonServer
from tests.support.checkpoints import ReferenceLlm, save_llama
from tests.support.clients import eventually, generate, greedy
from tests.support.commands import assert_refused, descendants, headway, start, wait_until_gone
from tests.support.models import add_python_model

LLAMA3_ROPE = {
    "rope_type": "llama3",
    "rope_theta": 500000.0,
    "factor": 8.0,
    "low_freq_factor": 1.0,
    "high_freq_factor": 4.0,
    "original_max_position_embeddings": 32,
}


def contents(root):
    files = (path for path in root.rglob("*") if path.is_file() and ".export" not in path.parts)
    return {path: path.read_bytes() for path in files}


def test_a_new_model_without_grouped_attention_is_served(tmp_path):
    checkpoint = save_llama(tmp_path / 'my "llama"', num_key_value_heads=4)
    result = headway("export", checkpoint, "--name", "mine", "--json", cwd=tmp_path)
    assert result.returncode == 0, result.stderr
    assert json.loads(result.stdout)["models"][0]["checkpoint"] == str(checkpoint)
    with TritonServer(tmp_path / "model_repository") as server:
        server.load("mine")
        answer = generate(server.grpc_address, "the bus", greedy(20), model="mine")
    assert answer.ids == ReferenceLlm(checkpoint).greedy("the bus", 20)


@pytest.mark.parametrize(
    "variant",
    [
        {"num_key_value_heads": 1, "tie_word_embeddings": True},
        {"attention_bias": True, "mlp_bias": True, "head_dim": 32},
        {"rope_parameters": LLAMA3_ROPE, "num_hidden_layers": 1},
        {"sliding_window": 7},
        {"architecture": transformers.MistralForCausalLM, "sliding_window": 7},
        {"architecture": transformers.MistralForCausalLM, "sliding_window": None},
        {"architecture": transformers.Qwen2ForCausalLM, "tie_word_embeddings": True},
        {
            "architecture": transformers.Qwen2ForCausalLM,
            "use_sliding_window": True,
            "sliding_window": 9,
            "max_window_layers": 1,
        },
        {"architecture": transformers.Qwen3ForCausalLM, "head_dim": 32},
    ],
)
def test_variants_of_the_architecture_pass_the_check(tmp_path, variant):
    assert "logits within" in worker.export(str(save_llama(tmp_path / "in", **variant)), tmp_path, None)


def test_a_graph_that_differs_from_transformers_is_refused(tiny_llama, tmp_path, monkeypatch):
    monkeypatch.setattr(
        GraphWriter, "parameter", lambda self, t: self.weight(np.float32(1.01) * t.detach().numpy())
    )
    with pytest.raises(HeadwayError, match="differs from transformers"):
        worker.export(str(tiny_llama), tmp_path, None)


def test_unsupported_checkpoints_are_refused_by_name(tiny_llama, tiny_bert, tmp_path):
    transformers.GPT2Config().save_pretrained(tmp_path / "gpt2")
    with pytest.raises(BadInput, match="'gpt2' is not supported"):
        worker.export(str(tmp_path / "gpt2"), tmp_path, None)
    with pytest.raises(BadInput, match="is a text encoder"):
        worker.export(str(tiny_bert), tmp_path, "decoder")
    with pytest.raises(BadInput, match="does not exist"):
        worker.export(str(tmp_path / "absent"), tmp_path, None)
    deeper = shutil.copytree(tiny_llama, tmp_path / "deeper")
    transformers.AutoConfig.from_pretrained(deeper, num_hidden_layers=3).save_pretrained(deeper)
    with pytest.raises(BadInput, match="lacks 9 of its model's weights"):
        worker.export(str(deeper), tmp_path, None)


def test_a_damaged_checkpoint_changes_nothing(own_repository, tiny_llama, tmp_path):
    damaged = shutil.copytree(tiny_llama, tmp_path / "damaged")
    (damaged / "model.safetensors").write_bytes(b"cut short")
    before = contents(own_repository.root)
    assert_refused(headway("export", damaged, "--name", "chat", cwd=tmp_path), 2, "cannot export")
    assert contents(own_repository.root) == before


def test_a_users_own_model_and_a_bad_name_are_refused(own_repository, tiny_llama, tmp_path):
    add_python_model(own_repository.root, "theirs")
    assert_refused(headway("export", tiny_llama, "--name", "theirs", cwd=tmp_path), 2, "left alone")
    assert_refused(headway("export", tiny_llama, "--name", "../out", cwd=tmp_path), 2, "cannot be a name")


@pytest.mark.parametrize("how", [signal.SIGINT, signal.SIGKILL])
def test_an_interrupted_export_leaves_earlier_files_whole_and_no_process(own_repository, tmp_path, how):
    checkpoint = save_llama(tmp_path / "other", seed=1)
    before = contents(own_repository.root)
    with start("export", checkpoint, "--name", "chat", cwd=tmp_path) as process:
        children = eventually(lambda: len(found := descendants(process)) > 1 and found)
        process.send_signal(how)
    wait_until_gone(children)
    assert contents(own_repository.root) == before


def test_an_embedder_takes_as_many_tokens_as_sentence_transformers_does(tiny_bert, tmp_path):
    checkpoint = shutil.copytree(tiny_bert, tmp_path / "in")
    (checkpoint / "sentence_bert_config.json").write_text('{"max_seq_length": 100}')
    worker.export(str(checkpoint), tmp_path, None)
    assert Manifest.read(tmp_path).max_tokens == 100
