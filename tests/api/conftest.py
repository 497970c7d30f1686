import grpc
import pytest
from google.protobuf import descriptor_pool, json_format, message_factory
from grpc_reflection.v1alpha.proto_reflection_descriptor_database import ProtoReflectionDescriptorDatabase


class ReflectionClient:
    """As grpcurl does, it learns the service from the server, and takes requests as JSON."""

    def __init__(self, address, key):
        self.channel = grpc.insecure_channel(address, [("grpc.enable_http_proxy", 0)])
        self.database = ProtoReflectionDescriptorDatabase(self.channel)
        self._pool = descriptor_pool.DescriptorPool(self.database)
        self._service = self._pool.FindServiceByName("headway.v1.ControlPlane")
        self._key = key

    def __call__(self, method, key=None, **fields):
        described = self._service.methods_by_name[method]
        request = json_format.ParseDict(fields, message_factory.GetMessageClass(described.input_type)())
        call = (self.channel.unary_stream if described.server_streaming else self.channel.unary_unary)(
            f"/{self._service.full_name}/{method}",
            type(request).SerializeToString,
            message_factory.GetMessageClass(described.output_type).FromString,
        )
        key = self._key if key is None else key
        return call(request, metadata=[("authorization", f"Bearer {key}")] if key else [], timeout=300)

    def refusal(self, method, **fields):
        """The name of the status, and its message."""
        with pytest.raises(grpc.RpcError) as caught:
            list(self(method, **fields))
        return caught.value.code().name, caught.value.details()


@pytest.fixture(scope="session")
def connect():
    return lambda gateway, key="": ReflectionClient(gateway.grpc_address, key)
