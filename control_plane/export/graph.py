"""Builds an ONNX graph whose weights stream to a file beside it, so that no size limit applies."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np
import onnx
from numpy.typing import NDArray
from onnx import TensorProto, helper, numpy_helper

MICROSOFT = "com.microsoft"
# ONNX Runtime maps weights from the file only at offsets that are whole pages.
_ALIGNMENT_BYTES = 65536


class GraphWriter:
    def __init__(self, path: Path, opset: int = 21) -> None:
        self._path, self._opset = path, opset
        self._weights_path = path.with_name(path.name + ".data")
        # An open session may have mapped an earlier file of this name.
        self._weights_path.unlink(missing_ok=True)
        self._weights_path.touch()
        self.proto = onnx.GraphProto(name=path.stem)

    def input(self, name: str, element_type: int, shape: Sequence[int | str]) -> str:
        self.proto.input.append(helper.make_tensor_value_info(name, element_type, shape))
        return name

    def output(self, name: str, shape: Sequence[int | str], element_type: int = TensorProto.FLOAT) -> str:
        self.proto.output.append(helper.make_tensor_value_info(name, element_type, shape))
        return name

    def integers(self, values: Sequence[int]) -> str:
        return self.constant(np.array(values, np.int64))

    def constant(self, values: NDArray[Any] | np.generic, name: str = "") -> str:
        name = name or f"constant.{len(self.proto.initializer)}"
        self.proto.initializer.append(numpy_helper.from_array(np.asarray(values), name))
        return name

    def weight(self, values: NDArray[Any], name: str = "") -> str:
        tensor = self.proto.initializer.add(
            name=name or f"weight.{len(self.proto.initializer)}",
            data_type=helper.np_dtype_to_tensor_dtype(values.dtype),
            dims=values.shape,
            data_location=TensorProto.EXTERNAL,
        )
        with self._weights_path.open("ab") as file:
            file.write(bytes(-file.tell() % _ALIGNMENT_BYTES))
            place = {"location": self._weights_path.name, "offset": file.tell(), "length": values.nbytes}
            file.write(np.ascontiguousarray(values).data)
        for key, value in place.items():
            tensor.external_data.add(key=key, value=str(value))
        return str(tensor.name)

    def parameter(self, tensor: Any) -> str:
        """One of torch's, as a weight in fp32."""
        return self.weight(tensor.detach().float().contiguous().numpy())

    def fresh_name(self, role: str) -> str:
        return f"{role}.{len(self.proto.node)}"

    def node(self, op: str, inputs: Sequence[str], outputs: Sequence[str] = (), **attributes: Any) -> str:
        """Adds a node and returns its first output."""
        outputs = outputs or [self.fresh_name(op)]
        self.proto.node.append(helper.make_node(op, inputs, outputs, self.fresh_name(op), **attributes))
        return outputs[0]

    def save(self) -> None:
        opsets = [helper.make_opsetid("", self._opset), helper.make_opsetid(MICROSOFT, 1)]
        model = helper.make_model(self.proto, opset_imports=opsets, ir_version=10, producer_name="headway")
        self._path.write_bytes(model.SerializeToString())
