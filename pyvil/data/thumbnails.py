"""Pictures as a page embeds them."""

import base64
import io
import math

import numpy as np
from PIL import Image

#: A picture this small is shown enlarged, where compression would show too.
_LOSSLESS_SIDE = 160
_LONGEST_WEBP = 16383


def data_uri(picture: Image.Image, side: int) -> str:
    """Without metadata, and within the area of a square, so that a long strip stays legible."""
    shown, content = Image.fromarray(np.asarray(picture)), io.BytesIO()
    longest = min(side * math.sqrt(max(shown.size) / min(shown.size)), _LONGEST_WEBP)
    shown.thumbnail((longest, longest), Image.Resampling.LANCZOS)
    shown.save(content, "WEBP", lossless=max(picture.size) <= _LOSSLESS_SIDE, quality=90)
    return f"data:image/webp;base64,{base64.b64encode(content.getvalue()).decode()}"
