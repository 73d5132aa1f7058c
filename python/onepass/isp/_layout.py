"""What a caller says about a module's rows: their names, and which camera took each frame."""

import os
import re
from collections import Counter
from collections.abc import Iterable

from onepass._arguments import as_integer, wrong_type
from onepass._files import PathLike


def check_path(op: str, name: str, path: object) -> None:
    if not isinstance(path, str | os.PathLike):
        raise wrong_type(op, name, path, "a path")


def checked_names(argument: str, names: Iterable[PathLike], count: int) -> list[str]:
    if isinstance(names, str | os.PathLike):
        raise TypeError(f"{argument} is the single name {names!r}, expected a list of {count}")
    if not isinstance(names, Iterable):
        raise TypeError(f"{argument} is {names!r}, expected a list of {count} names")
    texts = [os.fspath(name) if isinstance(name, os.PathLike) else name for name in names]
    if len(texts) != count:
        raise ValueError(f"{argument} has {len(texts)} names, expected {count}")
    for index, text in enumerate(texts):
        if not isinstance(text, str):
            raise TypeError(f"{argument}[{index}] is {text!r}, expected text or a path")
        if re.search(r"[\ud800-\udfff]", text):
            raise ValueError(f"{argument}[{index}] is {text!r}, which is not valid Unicode")
    if repeated := [text for text, uses in Counter(texts).items() if uses > 1]:
        raise ValueError(f"{argument} has {repeated[0]!r} twice; each name must differ")
    return texts


def checked_frame_cameras(indices: Iterable[int] | None, frames: int, cameras: int) -> list[int]:
    if indices is None:
        if cameras > 1:
            raise ValueError(f"there are {cameras} cameras, so pass frame_cameras: each frame's")
        return [0] * frames
    if not isinstance(indices, Iterable):
        raise TypeError(f"frame_cameras is {indices!r}, expected a list of {frames} indices")
    numbers = [
        as_integer("isp", f"frame_cameras[{frame}]", index) for frame, index in enumerate(indices)
    ]
    if len(numbers) != frames:
        raise ValueError(f"frame_cameras has {len(numbers)} indices, expected {frames}")
    for frame, camera in enumerate(numbers):
        if not 0 <= camera < cameras:
            raise IndexError(f"frame_cameras[{frame}] is {camera}, but there are {cameras} cameras")
    return numbers


def default_camera_names(cameras: int) -> list[str]:
    return [f"camera_{index}" for index in range(cameras)]


def file_labels(camera_names: Iterable[str]) -> list[str]:
    """Names that are safe in a file name, as PPISP forms them, but never too long or alike."""
    labels: list[str] = []
    for index, name in enumerate(camera_names):
        label = re.sub(r"[^\w-]", "_", name).encode()[:200].decode(errors="ignore")
        label = label or f"camera_{index}"
        while label.casefold() in map(str.casefold, labels):
            label += f"_{index}"
        labels.append(label)
    return labels
