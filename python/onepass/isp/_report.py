import re
from collections.abc import Iterable
from pathlib import Path

from onepass._arguments import wrong_type
from onepass._files import PathLike
from onepass.isp._layout import (
    check_path,
    checked_frame_cameras,
    checked_names,
    default_camera_names,
    file_labels,
)
from onepass.isp._module import PPISP


def _natural_order(name: str) -> list[str | int]:
    """Puts img2 before img10."""
    return [int(part) if place % 2 else part for place, part in enumerate(re.split(r"(\d+)", name))]


def export_report(
    module: PPISP,
    output_dir: PathLike,
    *,
    image_names: Iterable[PathLike] | None = None,
    camera_names: Iterable[str] | None = None,
    frame_cameras: Iterable[int] | None = None,
) -> list[Path]:
    """Draws what a module has learnt, on a page for each camera. It needs matplotlib.

    Args:
        image_names: Each frame's name. With them, frames are drawn in the order of their names.
        frame_cameras: The index of each frame's camera, if there are several.

    Returns:
        Each camera's `<name>_ppisp_report.pdf`. A PNG of the same name lies beside it.
    """
    if not isinstance(module, PPISP):
        raise wrong_type("isp.export_report", "module", module, "a PPISP")
    check_path("isp.export_report", "output_dir", output_dir)
    try:
        from onepass.isp._report_page import draw_page
    except ModuleNotFoundError as error:
        raise ImportError(f"The report needs {error.name}: pip install matplotlib") from error

    frames, cameras = module.num_frames, module.num_cameras
    taken_by = checked_frame_cameras(frame_cameras, frames, cameras)
    titles = default_camera_names(cameras) if camera_names is None else list(camera_names)
    if len(titles) != cameras:
        raise ValueError(f"camera_names has {len(titles)} names, expected {cameras}")
    names = list(map(str, range(frames)))
    if image_names is not None:
        names = checked_names("image_names", image_names, frames)
    order = sorted(range(frames), key=lambda frame: _natural_order(names[frame]))
    exposure, vignetting, color, crf = (table.detach().float().cpu() for table in module._tables())

    folder = Path(output_dir)
    folder.mkdir(parents=True, exist_ok=True)
    paths = [folder / f"{label}_ppisp_report.pdf" for label in file_labels(titles)]
    for camera, path in enumerate(paths):
        own = [frame for frame in order if taken_by[frame] == camera]
        tables = exposure[own], vignetting[camera][None], color[own], crf[camera][None]
        page = draw_page(titles[camera], [names[frame] for frame in own], *tables)
        page.savefig(path)
        page.savefig(path.with_suffix(".png"), dpi=110)
    return paths
