"""Two stitchers' corrections. Both need the photos on one surface, so the ground must be flat."""

import itertools
import math
import re
import subprocess
import tempfile
from pathlib import Path

import cv2
import numpy as np
from PIL import Image

from benchmarks.photo_tool.scene import Floats, View

OPENCV_COMPENSATORS = {
    "gain": cv2.detail.GainCompensator,
    "channels": cv2.detail.ChannelsCompensator,
    "blocks of channels": cv2.detail.BlocksChannelsCompensator,
}


def _onto_first(views: list[View]) -> list[Floats]:
    """Each photo's homography onto the plane that best fits the points, as the first sees it."""
    points = np.concatenate([view.points for view in views])
    axes = np.linalg.svd(points - points.mean(0), full_matrices=False).Vh[:2].T
    grounds = [cv2.findHomography(view.pixels, view.points @ axes, cv2.LMEDS)[0] for view in views]
    # Only the similarity, or a slight tilt of the first photo would stretch the far ones.
    back = cv2.estimateAffine2D(views[0].points @ axes, views[0].pixels, method=cv2.LMEDS)[0]
    return [np.vstack([back, [0, 0, 1]]) @ ground for ground in grounds]


def opencv(kind: str, views: list[View], photos: Path, output: Path) -> None:
    images = [cv2.imread(str(photos / view.name)) for view in views]
    corners, warps, warped, masks = [], [], [], []
    for image, homography in zip(images, _onto_first(views), strict=True):
        height, width = image.shape[:2]
        outline = np.array([[[0, 0], [width, 0], [0, height], [width, height]]], np.float32)
        left, top, *size = cv2.boundingRect(cv2.perspectiveTransform(outline, homography))
        warp = np.array([[1, 0, -left], [0, 1, -top], [0, 0, 1]]) @ homography
        corners.append((left, top))
        warps.append(warp)
        warped.append(cv2.warpPerspective(image, warp, size, borderMode=cv2.BORDER_REPLICATE))
        masks.append(cv2.warpPerspective(np.full((height, width), 255, np.uint8), warp, size))
    # Its gains are pulled toward 1, and repeated passes are its own remedy.
    blocks = (128, 128) if "blocks" in kind else ()
    compensator = OPENCV_COMPENSATORS[kind](*blocks, 5)
    compensator.feed(corners, warped, masks)
    for index, (view, image) in enumerate(zip(views, images, strict=True)):
        # Its gains alone go back, so that the photo is not blurred by two warps.
        grey = compensator.apply(
            index, corners[index], np.full_like(warped[index], 128), masks[index]
        )
        gains = cv2.warpPerspective(
            grey.astype(np.float32) / 128,
            np.linalg.inv(warps[index]),
            image.shape[1::-1],
            borderMode=cv2.BORDER_REPLICATE,
        )
        corrected = (image * gains).round().clip(0, 255).astype(np.uint8)
        cv2.imwrite(str(output / view.name), corrected, [cv2.IMWRITE_JPEG_QUALITY, 95])


def _control_points(views: list[View]) -> str:
    lines = []
    for (a, first), (b, second) in itertools.combinations(enumerate(views), 2):
        _, here, there = np.intersect1d(first.ids, second.ids, return_indices=True)
        for (x, y), (u, v) in zip(
            first.pixels[here] - 0.5, second.pixels[there] - 0.5, strict=True
        ):
            lines.append(f"c n{a} N{b} x{x} y{y} X{u} Y{v} t0\n")
    return "".join(lines)


def hugin(views: list[View], photos: Path, output: Path) -> None:
    """Aligns the photos as a mosaic, runs vig_optimize, and renders each in its own frame."""
    with Image.open(photos / views[0].name) as first:
        width, height = first.size
    field = 2 * math.degrees(math.atan(width / 2 / views[0].focal_length))
    with tempfile.TemporaryDirectory() as folder:
        project = Path(folder, "project.pto")

        def run(program: str, *arguments: object) -> None:
            command = [program, "-o", project, *arguments]
            subprocess.run(list(map(str, command)), check=True, capture_output=True)

        run("pto_gen", f"--fov={field}", *((photos / view.name).absolute() for view in views))
        project.write_text(project.read_text() + _control_points(views))
        centre = np.array([[[width / 2, height / 2], [width / 2 + 1, height / 2]]])
        starts = []
        for index, homography in enumerate(_onto_first(views)):
            middle, right = cv2.perspectiveTransform(centre, homography)[0]
            x, y = (middle - centre[0, 0]) / views[0].focal_length
            roll = math.degrees(math.atan2(*(right - middle)[::-1]))
            starts += [f"TrX{index}={x:f},TrY{index}={y:f},r{index}={roll:f}"] * (index > 0)
        run("pto_var", "--set=" + ",".join(starts), "--opt=y,p,r,TrX,TrY,TrZ,b", project)
        run("autooptimiser", "-n", project)
        run("pano_modify", "--projection=0", "--fov=AUTO", "--canvas=AUTO", project)
        run("pto_var", "--opt=Eev,Er,Eb,Ra,Rb,Rc,Rd,Re,Vb,Vc,Vd", project)
        run("vig_optimize", "-p", 2000, project)
        run("pto_var", "--set=y=0,p=0,r=0,b=0,TrX=0,TrY=0,TrZ=0", project)
        run("pano_modify", "--output-exposure=AUTO", f"--fov={field}", project)
        project.write_text(
            re.sub(r"^p f0 w\d+ h\d+", f"p f0 w{width} h{height}", project.read_text(), flags=re.M)
        )
        subprocess.run(["nona", "-m", "TIFF_m", "-o", f"{folder}/out", project], check=True)
        for view, path in zip(views, sorted(Path(folder).glob("out*.tif")), strict=True):
            Image.open(path).convert("RGB").save(output / view.name, quality=95)
