"""Names that become file or folder names."""

import re
import unicodedata

from control_plane.errors import brief

_NAME = re.compile(r"\w[\w.+ -]{0,99}")


def checked_name(name: object) -> str:
    """Refuses a name that could leave its folder or break a config."""
    text = str(name) if isinstance(name, str | int) and not isinstance(name, bool) else ""
    # macOS writes an accent as a character of its own.
    text = unicodedata.normalize("NFC", text).strip()
    if not _NAME.fullmatch(text):
        raise ValueError(
            f"{brief(name)} cannot be a name: use up to 100 letters, digits, spaces, '_', '-' and '.', "
            "starting with a letter or digit"
        )
    return text
