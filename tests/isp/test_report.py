import pytest
import torch
from matplotlib.figure import Figure
from PIL import Image

from onepass.isp import PPISP, PPISPConfig, export_report
from support import run_python, unsettled
from tests.isp import reference


def module_with(cameras, frames, device="cpu"):
    return unsettled(PPISP(cameras, frames, PPISPConfig(use_controller=False), device=device))


@pytest.fixture
def pages(monkeypatch):
    """The figures, which are then not rendered."""
    pages = {}
    monkeypatch.setattr(Figure, "savefig", lambda page, path, **_: pages.setdefault(page, path))
    return pages


def curves(page, title):
    axes = next(axes for axes in page.axes if axes.get_title() == title)
    lines = [line for line in axes.lines if not line.get_label().startswith("_")]
    return torch.tensor(lines[0].get_xdata()), torch.stack(
        [torch.tensor(line.get_ydata()) for line in lines], 1
    )


def test_frames_go_to_their_camera_in_the_order_of_their_names(pages, tmp_path, device):
    module, names = module_with(2, 5, device), ["i10", "i3", "i9", "i1", "i2"]
    export_report(module, tmp_path, image_names=names, frame_cameras=[0, 1, 0, 1, 0])
    for page, frames in zip(pages, ([4, 2, 0], [3, 1]), strict=True):
        assert curves(page, "Exposure")[1][:, 0].tolist() == module.exposure_params[frames].tolist()


def test_the_curves_are_the_cameras_own(pages, tmp_path):
    module = module_with(2, 2).requires_grad_(False)
    export_report(module, tmp_path, frame_cameras=[1, 0])
    page, (_, vignetting, color, crf) = list(pages)[1], module.parameters()

    light, response = curves(page, "Response")
    expected = reference._respond(light[:, None].expand(-1, 3), crf[1])
    torch.testing.assert_close(response, expected)
    radius, falloff = curves(page, "Vignetting")
    powers = radius[:, None] ** torch.tensor([2, 4, 6])
    torch.testing.assert_close(falloff, 1 + powers @ vignetting[1, :, 2:].T)
    red, green, blue = reference._recolour(torch.ones(3), color[0])
    drift = curves(page, "Colour drift of grey")[1][0]
    torch.testing.assert_close(drift, torch.stack([red / green, blue / green]).log2())


def test_names_stay_text_and_files_stay_apart(tmp_path):
    cameras = [r"../$\bad{$", r"__/$\BAD{$", "é" * 300]
    module = module_with(3, 2)
    module.crf_params.data[1] = torch.nan
    paths = export_report(
        module,
        tmp_path / "out",
        image_names=[r"$\bad$", "b\n"],
        camera_names=cameras,
        frame_cameras=[0, 0],
    )
    assert [path.name for path in paths[:2]] == [
        "_____bad___ppisp_report.pdf",
        "_____BAD___1_ppisp_report.pdf",
    ]
    assert len(list((tmp_path / "out").iterdir())) == 6
    for path in paths:
        assert path.read_bytes().startswith(b"%PDF")
        with Image.open(path.with_suffix(".png")) as picture:
            assert picture.convert("L").getextrema() == (0, 255)


def test_matplotlib_is_needed_only_for_the_report(tmp_path):
    code = """
import sys
sys.modules["matplotlib"] = None
from onepass import isp
isp.export_report(isp.PPISP(1, 1, device="cpu"), ".")
"""
    assert run_python(code, cwd=tmp_path).stderr.endswith("pip install matplotlib\n")
