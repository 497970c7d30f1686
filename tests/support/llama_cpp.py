"""llama.cpp's server with a tiny random model: a real OpenAI-compatible server that starts in a second."""

from contextlib import contextmanager, suppress

import gguf
import numpy as np
import openai

from control_plane.load.texts import TextMaker
from control_plane.processes import Child
from tests.support.clients import eventually
from tests.support.gateway import fetch
from tests.support.programs import program, reserved_port

MODEL = "acme/tiny"
SLOTS, CONTEXT_TOKENS = 2, 4096
_WIDTH, _HEADS, _LAYERS = 64, 4, 2
_TEMPLATE = "{% for m in messages %}{{ m.role }}: {{ m.content }}\n{% endfor %}assistant:"


def save_gguf(path):
    """It says only plain words, and never ends by itself. Each word of the load driver's is one token."""
    words = {f"▁{word}" for word in TextMaker(None).make(5000, np.random.default_rng(0)).split()}
    pieces = sorted({word[:end] for word in words for end in range(1, len(word) + 1)})
    special = ["<unk>", "<s>", "</s>", *(f"<0x{byte:02X}>" for byte in range(256))]
    kinds = gguf.TokenType
    writer = gguf.GGUFWriter(path, "llama")
    writer.add_context_length(2**20)
    writer.add_embedding_length(_WIDTH)
    writer.add_feed_forward_length(_WIDTH)
    writer.add_block_count(_LAYERS)
    writer.add_head_count(_HEADS)
    writer.add_layer_norm_rms_eps(1e-5)
    writer.add_tokenizer_model("llama")
    writer.add_token_list([*special, *pieces])
    writer.add_token_scores([0.0] * (len(special) + len(pieces)))
    writer.add_token_types(
        [kinds.UNKNOWN, *[kinds.CONTROL] * 2, *[kinds.BYTE] * 256, *[kinds.NORMAL] * len(pieces)]
    )
    writer.add_chat_template(_TEMPLATE)
    random = np.random.default_rng(0)

    def weights(rows):
        return random.normal(0, 0.3, (rows, _WIDTH)).astype(np.float32)

    output = weights(len(special) + len(pieces))
    output[: len(special)] = 0
    tensors = {
        "token_embd": weights(len(output)),
        "output": output,
        "output_norm": np.ones(_WIDTH, np.float32),
    }
    for layer in range(_LAYERS):
        for name in ("attn_q", "attn_k", "attn_v", "attn_output", "ffn_gate", "ffn_up", "ffn_down"):
            tensors[f"blk.{layer}.{name}"] = weights(_WIDTH)
        for name in ("attn_norm", "ffn_norm"):
            tensors[f"blk.{layer}.{name}"] = np.ones(_WIDTH, np.float32)
    for name, tensor in tensors.items():
        writer.add_tensor(f"{name}.weight", tensor)
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()


def llama_command(weights, name=MODEL, context_tokens=CONTEXT_TOKENS):
    sizes = ["--parallel", SLOTS, "--ctx-size", SLOTS * context_tokens, "--threads", 1, "--threads-http", 16]
    return [program("llama-server"), "--model", str(weights), "--alias", name, "--metrics", *map(str, sizes)]


@contextmanager
def llama_server(weights, *flags, key=None, port=None, **options):
    port = port or reserved_port()
    where = ["--host", "127.0.0.1", "--port", str(port), *(["--api-key", key] if key else [])]
    with Child([*llama_command(weights, **options), *where, *flags]) as server:
        server.port, server.url = port, f"http://127.0.0.1:{port}/v1"
        server.openai = openai.OpenAI(base_url=server.url, api_key=key or "none", max_retries=0)
        server.request = lambda path, body=None: fetch(f"http://127.0.0.1:{port}{path}", body, key)
        eventually(lambda: _is_ready(server))
        yield server


def _is_ready(server):
    assert server.poll() is None, server.ending()
    with suppress(OSError):
        return server.request("/health").status == 200
