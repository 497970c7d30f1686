from control_plane.engine.transcribe_model import TranscribeModel


class TritonPythonModel(TranscribeModel):
    pass
