"""A design as one file to download, with the command that rolls it out."""

import base64
import io
import shlex
import zipfile

_PREDICTED = "# Predicted by Headway's designer, and not proven under load.\n"


def download(model: str, configs: dict[str, str], name: str, *, is_predicted: bool) -> dict[str, str]:
    """A model and those that it calls are applied together, so they come in one archive."""
    texts = {part: _PREDICTED * is_predicted + text for part, text in configs.items()}
    stem, apply = f"{model}-{name}", ["headway", "apply", "--model", model]
    if len(texts) == 1:
        file, (text,) = f"{stem}.pbtxt", texts.values()
        content, command = text.encode(), shlex.join([*apply, "--file", f"./{file}"])
    else:
        file, buffer = f"{stem}.zip", io.BytesIO()
        with zipfile.ZipFile(buffer, "w") as archive:
            for part, text in texts.items():
                archive.writestr(f"{stem}/{part}/configs/{name}.pbtxt", text)
        commands = ["unzip", "-o", f"./{file}"], [*apply, "--repository", f"./{stem}", "--config-name", name]
        content, command = buffer.getvalue(), " && ".join(map(shlex.join, commands))
    return {"file": file, "base64": base64.b64encode(content).decode(), "command": command}
