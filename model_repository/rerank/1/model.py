from control_plane.engine.rerank_model import RerankModel


class TritonPythonModel(RerankModel):
    pass
