"""A protobuf message as plain JSON."""

import base64
from typing import Any

from google.protobuf.descriptor import FieldDescriptor

Json = dict[str, Any]


def message_json(message: Any) -> Json:
    """As Triton's HTTP server writes it: with default values, and with 64-bit integers as numbers."""
    written: Json = {}
    for field in message.DESCRIPTOR.fields:
        value = getattr(message, field.name)
        if field.message_type and field.message_type.GetOptions().map_entry:
            entry = field.message_type.fields_by_name["value"]
            written[field.name] = {str(key): _value_json(entry, item) for key, item in sorted(value.items())}
        elif field.is_repeated:
            written[field.name] = [_value_json(field, item) for item in value]
        elif not field.has_presence or message.HasField(field.name):
            written[field.name] = _value_json(field, value)
    return written


def _value_json(field: FieldDescriptor, value: Any) -> Any:
    if field.message_type:
        return message_json(value)
    if field.enum_type:
        return field.enum_type.values_by_number[value].name
    return base64.b64encode(value).decode() if isinstance(value, bytes) else value
