"""The control plane's messages, compiled from its .proto file, so that no generated code can drift."""

import tempfile
from pathlib import Path
from typing import Any

from google.protobuf import descriptor_pb2, descriptor_pool, message_factory
from grpc_tools import protoc

from control_plane.errors import HeadwayError

_ROOT = Path(__file__).parent
_FILE = "headway/v1/control_plane.proto"
Message = Any


def _compile() -> Any:
    with tempfile.NamedTemporaryFile(prefix="headway-") as compiled:
        if protoc.main(["protoc", f"--proto_path=={_ROOT}", f"--descriptor_set_out={compiled.name}", _FILE]):
            raise HeadwayError(f"{_ROOT / _FILE} does not compile: install Headway again")
        (file,) = descriptor_pb2.FileDescriptorSet.FromString(compiled.read()).file
    # Reflection answers from the default pool.
    return descriptor_pool.Default().AddSerializedFile(file.SerializeToString())


_DESCRIPTOR = _compile()
SERVICE = _DESCRIPTOR.services_by_name["ControlPlane"]


def read_request(method: str, raw: bytes) -> Message:
    return message_factory.GetMessageClass(SERVICE.methods_by_name[method].input_type).FromString(raw)


def write_response(method: str, fields: dict[str, Any]) -> bytes:
    """A nested message is a dict, and None leaves a field out."""
    response = message_factory.GetMessageClass(SERVICE.methods_by_name[method].output_type)(**fields)
    return response.SerializeToString()
