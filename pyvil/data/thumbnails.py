"""Pictures as a page embeds them."""

import base64
import io

import numpy as np
from PIL import Image

#: A picture this small is shown enlarged, where compression would show too.
_LOSSLESS_SIDE = 160


def data_uri(picture: Image.Image, side: int) -> str:
    """At most ``side`` pixels either way, and with none of its file's metadata."""
    shown, content = Image.fromarray(np.asarray(picture)), io.BytesIO()
    shown.thumbnail((side, side), Image.Resampling.LANCZOS)
    shown.save(content, "WEBP", lossless=max(picture.size) <= _LOSSLESS_SIDE, quality=90)
    return f"data:image/webp;base64,{base64.b64encode(content.getvalue()).decode()}"
