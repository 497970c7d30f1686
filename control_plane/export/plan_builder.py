"""The process that builds a TensorRT plan: `python -m control_plane.export.plan_builder FOLDER DRAFT`.

The draft holds the `plan.json` to build by. The last line of output is the outcome, as JSON.
"""

import sys
from pathlib import Path

from control_plane.engine.runtimes.onnx_session import open_session
from control_plane.engine.runtimes.tensorrt_session import PlanSession
from control_plane.errors import HeadwayError
from control_plane.export.precision import expected_answers, require_close, write_half
from control_plane.export.worker import report
from control_plane.model_contract.manifest import ONNX_FILE, PLAN_FILE, Manifest
from control_plane.triton.plans import PlanRecord, PlanShapes

_CHECKED_ROWS = 4


def build_and_check(folder: Path, draft: Path) -> str:
    record, manifest = PlanRecord.read(draft), Manifest.read(folder)
    assert record
    cases = expected_answers(folder, manifest.max_tokens, min(_CHECKED_ROWS, record.shapes.most_rows))
    graph, checks = folder / ONNX_FILE, []
    if record.precision == "fp16" and manifest.precision != "fp16":
        # A strongly typed network takes its precision from the graph.
        write_half(graph, graph := draft / ONNX_FILE)
        checks.append(require_close(open_session(graph), cases, "the fp16 graph"))
    (draft / PLAN_FILE).write_bytes(build(graph, record.shapes))
    return "; ".join([*checks, require_close(PlanSession(draft / PLAN_FILE, 0), cases, "the plan")])


def build(graph: Path, shapes: PlanShapes) -> bytes:
    import tensorrt

    logger = tensorrt.Logger(tensorrt.Logger.ERROR)
    builder = tensorrt.Builder(logger)
    # TensorRT 11 types every network strongly, and 10 does with this flag.
    network = builder.create_network(1 << int(tensorrt.NetworkDefinitionCreationFlag.STRONGLY_TYPED))
    parser = tensorrt.OnnxParser(network, logger)
    # From the file, so that it finds the weights beside it.
    if not parser.parse_from_file(str(graph)):
        cause = parser.get_error(0).desc() if parser.num_errors else "it gave no reason"
        raise HeadwayError(f"TensorRT cannot read the graph: {cause}")
    config = builder.create_builder_config()
    for usual_rows in shapes.usual_rows:
        profile = builder.create_optimization_profile()
        for tensor in map(network.get_input, range(network.num_inputs)):
            profile.set_shape(tensor.name, *shapes.bounds(list(tensor.shape), usual_rows))
        config.add_optimization_profile(profile)
    if (plan := builder.build_serialized_network(network, config)) is None:
        raise HeadwayError("TensorRT could not build it; if the GPU is short of memory, lower max_batch_size")
    return bytes(plan)


if __name__ == "__main__":
    report(lambda: build_and_check(*map(Path, sys.argv[1:])))
