from control_plane.engine.chat_model import ChatModel


class TritonPythonModel(ChatModel):
    pass
