"""Calls a gateway's control plane, for the commands."""

import os
from collections.abc import Iterator
from typing import Any

import grpc
from google.protobuf import message_factory

from control_plane.api.schema import SERVICE, Message
from control_plane.errors import BadInput, HeadwayError
from control_plane.triton.connection import Address

KEY_VARIABLE = "HEADWAY_ADMIN_KEY"
_CA_VARIABLE = "HEADWAY_CA"
_UNARY_TIMEOUT_S = 30
_BAD_INPUT = (grpc.StatusCode.INVALID_ARGUMENT, grpc.StatusCode.NOT_FOUND)
_NOT_ADMIN = (grpc.StatusCode.UNAUTHENTICATED, grpc.StatusCode.PERMISSION_DENIED)


def call(server: str, method: str, **fields: Any) -> Iterator[Message]:
    described = SERVICE.methods_by_name[method]
    request = message_factory.GetMessageClass(described.input_type)(**fields).SerializeToString()
    read = message_factory.GetMessageClass(described.output_type).FromString
    if not (key := os.environ.get(KEY_VARIABLE, "").strip()).isascii() or not key.isprintable():
        raise BadInput(f"{KEY_VARIABLE} must be plain ASCII")
    metadata, path = [("authorization", f"Bearer {key}")] if key else [], f"/{SERVICE.full_name}/{method}"
    try:
        with Address.parse(server).channel(grpc, (_CA_VARIABLE,)) as channel:
            if described.server_streaming:
                yield from map(read, channel.unary_stream(path)(request, metadata=metadata))
            else:
                yield read(channel.unary_unary(path)(request, metadata=metadata, timeout=_UNARY_TIMEOUT_S))
    except grpc.RpcError as error:
        code, said = error.code(), error.details() or ""
        if code in _NOT_ADMIN:
            raise HeadwayError(f"{method} needs the gateway's admin key: put it in {KEY_VARIABLE}") from None
        if code is grpc.StatusCode.UNIMPLEMENTED:
            raise HeadwayError(
                f"{server} is not a Headway gateway, or is an older one: check --server"
            ) from None
        if code is grpc.StatusCode.UNAVAILABLE and "failed to connect" in said.lower():
            raise HeadwayError(
                f"no gateway answers at {server}: start 'headway serve', or check --server"
            ) from None
        raise (BadInput if code in _BAD_INPUT else HeadwayError)(said) from None
