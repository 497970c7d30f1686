from control_plane.engine.embed_model import EmbedModel


class TritonPythonModel(EmbedModel):
    pass
