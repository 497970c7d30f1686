"""The least that a gRPC gateway in Python can do: forward bytes. `python -m benchmarks.proxy PORT TRITON`."""

import sys

import grpc
import uvloop

SERVICE = "inference.GRPCInferenceService"


async def main(port: str, triton: str) -> None:
    async with grpc.aio.insecure_channel(triton) as channel:
        infer = channel.unary_unary(f"/{SERVICE}/ModelInfer")

        async def forward(request: bytes, _: object) -> bytes:
            return await infer(request)

        server = grpc.aio.server()
        handlers = {"ModelInfer": grpc.unary_unary_rpc_method_handler(forward)}
        server.add_generic_rpc_handlers([grpc.method_handlers_generic_handler(SERVICE, handlers)])
        server.add_insecure_port(f"127.0.0.1:{port}")
        await server.start()
        print("ready", file=sys.stderr, flush=True)
        await server.wait_for_termination()


if __name__ == "__main__":
    uvloop.run(main(*sys.argv[1:]))
