"""Loads the library that suits this CPU. The structures mirror `c/model.h`."""

import ctypes
from ctypes import POINTER, Structure, c_float, c_int32, c_void_p
from enum import IntEnum
from pathlib import Path

from control_plane.errors import BadInput
from control_plane.native_build import FOLDER, library_path, runnable_kernels

ALIGNMENT = 64


class Format(IntEnum):
    FP32, BF16, FP16, INT8 = range(4)


def _fields(kind: type, names: str) -> list[tuple[str, type]]:
    return [(name, kind) for name in names.split()]


class Matrix(Structure):
    _fields_ = _fields(c_void_p, "panels bias scales offsets") + _fields(
        c_int32, "format inputs outputs mixed"
    )


class Norm(Structure):
    _fields_ = [("weights", c_void_p), ("epsilon", c_float), ("width", c_int32)]


class Layer(Structure):
    _fields_ = [
        *_fields(Norm, "attention_norm query_norm key_norm mlp_norm"),
        *_fields(Matrix, "qkv attention_output gate_and_up down"),
        ("window", c_int32),
    ]


class Model(Structure):
    _fields_ = [
        ("layers", POINTER(Layer)),
        ("final_norm", Norm),
        ("head", Matrix),
        *_fields(c_void_p, "cosines sines pages"),
        *_fields(c_int32, "kv_format layer_count heads kv_heads head_size context_tokens"),
    ]


class Step(Structure):
    _fields_ = [
        *_fields(c_void_p, "residual positions tables page_numbers logit_rows logits"),
        *_fields(c_int32, "rows logit_count"),
    ]


def open_library(kernels: str = "auto", folder: Path = FOLDER) -> ctypes.CDLL:
    runnable = runnable_kernels(folder)
    if kernels not in ("auto", *runnable):
        raise BadInput(f"this CPU cannot run the {kernels} kernels: use auto, or {' or '.join(runnable)}")
    library = ctypes.CDLL(str(library_path(runnable[0] if kernels == "auto" else kernels, folder)))
    library.open_workspace.restype = c_void_p
    library.open_workspace.argtypes = POINTER(Model), c_int32, c_int32
    library.close_workspace.argtypes = (c_void_p,)
    library.run_step.argtypes = c_void_p, POINTER(Step)
    library.sample.argtypes = c_void_p, c_void_p, c_void_p, c_int32, c_void_p
    return library
