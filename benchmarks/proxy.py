"""The least that a gRPC gateway can do: forward bytes. `python -m benchmarks.proxy TRITON READY_FILE`."""

import json
import sys
from pathlib import Path

import grpc
import uvloop

from control_plane.files import write_atomically

SERVICE = "inference.GRPCInferenceService"


async def main(triton: str, ready_file: str) -> None:
    async with grpc.aio.insecure_channel(triton) as channel:
        infer = channel.unary_unary(f"/{SERVICE}/ModelInfer")

        async def forward(request: bytes, _: object) -> bytes:
            return await infer(request)

        server = grpc.aio.server()
        handlers = {"ModelInfer": grpc.unary_unary_rpc_method_handler(forward)}
        server.add_generic_rpc_handlers([grpc.method_handlers_generic_handler(SERVICE, handlers)])
        port = server.add_insecure_port("127.0.0.1:0")
        await server.start()
        write_atomically(Path(ready_file), json.dumps({"grpc": f"127.0.0.1:{port}"}))
        await server.wait_for_termination()


if __name__ == "__main__":
    uvloop.run(main(*sys.argv[1:]))
