"""The report, with the arguments and files of NVIDIA's."""

from collections import Counter
from collections.abc import Sequence
from pathlib import Path

import ppisp as package
from onepass import isp
from onepass._files import PathLike
from onepass.isp._calibration import save_as_ppisp, to_calibration
from onepass.isp._layout import file_labels

__all__ = ["export_ppisp_report"]


def _frame_cameras(module: isp.PPISP, frames_per_camera: Sequence[int]) -> list[int]:
    if len(frames_per_camera) != module.num_cameras or sum(frames_per_camera) != module.num_frames:
        raise ValueError(
            f"frames_per_camera is {list(frames_per_camera)}, expected {module.num_cameras} "
            f"counts that add up to {module.num_frames}"
        )
    in_turn = [camera for camera, count in enumerate(frames_per_camera) for _ in range(count)]
    known = getattr(module, "_frame_cameras", {})
    seen = [known.get(frame, -1) for frame in range(module.num_frames)]
    return seen if Counter(seen) == Counter(in_turn) else in_turn


def export_ppisp_report(
    ppisp: isp.PPISP,
    frames_per_camera: Sequence[int],
    output_dir: PathLike,
    camera_names: Sequence[str | None] | None = None,
) -> list[Path]:
    """Writes `ppisp_params.json`, and a PDF and a PNG for each camera. Returns the PDFs' paths.

    A frame belongs to the camera that it was trained with. If this module has not trained on every
    frame, the first camera's frames come first, and so on.
    """
    frame_cameras = _frame_cameras(ppisp, frames_per_camera)
    given = [None] * ppisp.num_cameras if camera_names is None else camera_names
    names = [name or f"camera_{index}" for index, name in enumerate(given)]
    paths = isp.export_report(ppisp, output_dir, camera_names=names, frame_cameras=frame_cameras)
    unnamed = [""] * ppisp.num_frames
    calibration = to_calibration(ppisp._tables(), unnamed, file_labels(names), frame_cameras)
    save_as_ppisp(calibration, Path(output_dir, "ppisp_params.json"), package.__version__)
    return paths
