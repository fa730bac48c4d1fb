"""Telling segmentation masks from the images that they lie beside."""

import re
from collections.abc import Collection

_WORDS = r"masks?|seg|segm|segmentations?|labels?|gt|ground[ _-]?truth|annotations?|superpixels"
_AFFIX = re.compile(
    rf"[ _.-](?:{_WORDS})(?:[ _-]?[0-9]{{1,2}})?$|^(?:{_WORDS})[ _-]", re.IGNORECASE
)
#: A folder of masks stands beside one of these. Beside ``no_mask``, ``mask`` is a class.
_OF_IMAGES = re.compile(r"(jpeg)?(images?|imgs?)|train(ing)?|test(ing)?|val(id)?", re.IGNORECASE)


def is_mask(stem: str, stems: Collection[str]) -> bool:
    """Whether a file is named after another of its folder, as ``x_mask`` is after ``x``."""
    return (original := _AFFIX.sub("", stem, count=1)) != stem and original in stems


def is_mask_folder(name: str, siblings: Collection[str]) -> bool:
    """Whether a folder holds the masks of the images in a folder beside it."""
    is_named_so = re.fullmatch(_WORDS, name, re.IGNORECASE)
    return bool(is_named_so) and any(map(_OF_IMAGES.fullmatch, siblings))
