"""Loads photographs as float32 RGB arrays in [0, 1]."""

import pathlib
import sys

import numpy as np
import skimage.data
from PIL import Image, ImageOps

# Those that ship inside scikit-image. The last is held out.
_BUNDLED = ("astronaut", "coffee", "rocket", "camera", "coins", "grass", "brick", "chelsea")
# Larger photographs are scaled down to this, which bounds time and memory.
_LONGEST_SIDE = 1024


def _to_rgb(image: Image.Image) -> np.ndarray:
    if image.mode.startswith(("I", "F")):  # 16- and 32-bit grey, which `convert` would clip
        values = np.nan_to_num(np.asarray(image, np.float32))
        white = 65535 if image.mode.startswith("I;16") else max(values.max(), 1)
        image = Image.fromarray(np.uint8(255 * np.clip(values / white, 0, 1) + 0.5))
    image = image.convert("RGBA")
    image.thumbnail((_LONGEST_SIDE, _LONGEST_SIDE))
    on_white = Image.alpha_composite(Image.new("RGBA", image.size, "white"), image)
    return np.asarray(on_white.convert("RGB"), np.float32) / 255


def bundled() -> list[np.ndarray]:
    return [_to_rgb(Image.fromarray(getattr(skimage.data, name)())) for name in _BUNDLED]


def from_folder(folder: pathlib.Path) -> list[np.ndarray]:
    """Every picture in or below `folder`, by name. Content decides what is a picture."""
    if not folder.is_dir():
        raise ValueError(f"{folder} is not a folder")
    photos = []
    for path in sorted(path for path in folder.rglob("*") if path.is_file()):
        try:
            with Image.open(path) as image:
                photos.append(_to_rgb(ImageOps.exif_transpose(image)))
        except (OSError, ValueError, SyntaxError, Image.DecompressionBombError) as error:
            print(f"Skipping {path}: {error}", file=sys.stderr)
    if not photos:
        raise ValueError(f"{folder} holds no picture that can be read")
    return photos


def hold_out(photos: list[np.ndarray]) -> tuple[list[np.ndarray], np.ndarray]:
    """Those to train on, and the last one. A lone picture is cut in two."""
    if len(photos) > 1:
        return photos[:-1], photos[-1]
    (photo,) = photos
    axis = int(photo.shape[1] > photo.shape[0])
    if photo.shape[axis] < 2:
        raise ValueError("a single picture of one pixel leaves nothing to hold out")
    first, second = np.array_split(photo, 2, axis)
    return [first], second


def random_crops(
    photos: list[np.ndarray], count: int, size: int, rng: np.random.Generator
) -> np.ndarray:
    def crop(photo: np.ndarray) -> np.ndarray:
        top, left = (rng.integers(max(n - size, 0) + 1) for n in photo.shape[:2])
        part = photo[top : top + size, left : left + size]
        return np.pad(part, [(0, size - n) for n in part.shape[:2]] + [(0, 0)], "symmetric")

    return np.stack([crop(photos[i]) for i in rng.integers(len(photos), size=count)])
