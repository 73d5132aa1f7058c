"""Which photos onepass-isp gives one camera, and what it finds for unusual lenses."""

import json
import math
import random

import numpy as np
import pytest
import torch
from PIL import ExifTags, Image

from assets import make_photo_set
from assets.camera_changes import expose
from assets.make_photo_set import HEIGHT, SIZE, WIDTH, places_on_grid
from photo_tool import Beach, needs_tool, pixels, run

pytestmark = needs_tool

Tag = ExifTags.Base
PLACES = places_on_grid(4, 3)
# Each of two lenses meets itself and the other, across and down.
TAKEN_BY = [0, 1, 1, 0, 1, 0] * 2
SPHERE = (
    b'<x:xmpmeta xmlns:x="adobe:ns:meta/">'
    b'<rdf:RDF xmlns:rdf="http://www.w3.org/1999/02/22-rdf-syntax-ns#">'
    b'<rdf:Description xmlns:GPano="http://ns.google.com/photos/1.0/panorama/"'
    b' GPano:ProjectionType="equirectangular"/></rdf:RDF></x:xmpmeta>'
)


class Fitted:
    def __init__(self, photos, *options):
        file = photos.parent / "fit.json"
        self.summary = run("fit", photos, "-o", file, "--force", *options)
        document = json.loads(file.read_text("utf-8"))
        self.cameras, self.images = document["cameras"], document["images"]

    def corner_of(self, photo):
        """The share of light in the corners."""
        alphas = self.cameras[self.images[photo]["camera"]]["vignetting"][1][2:]
        radius2 = (1 + (HEIGHT / WIDTH) ** 2) / 4
        return 1 + sum(alpha * radius2**power for power, alpha in enumerate(alphas, 1))

    def exposure_error(self, stops):
        return np.ptp([self.images[name]["exposure"] - stops[name] for name in stops]) / 2


def retag(beach, tags):
    """Gives each photo one body, and its tags. The shutter makes up for the aperture."""
    for name, own in zip(beach.places, tags, strict=True):
        with Image.open(beach.photos / name) as photo:
            exif = photo.getexif()
            exif[Tag.Model] = "Body"
            settings = exif.get_ifd(ExifTags.IFD.Exif)
            settings.update(own)
            settings[Tag.ExposureTime] *= (float(settings[Tag.FNumber]) / 4) ** 2
            photo.save(beach.photos / name, exif=exif, compress_level=1)


@pytest.mark.parametrize(
    ("tag", "values", "name", "bodies"),
    [
        (Tag.FNumber, (2.0, 8.0), "Body 360x240 f/2", 1),
        (Tag.FocalLength, (24.0, 70.0), "Body 24mm 360x240", 1),
        (Tag.LensModel, ("Fast", "Slow"), "Body Fast 360x240", 1),
        (Tag.BodySerialNumber, ("17", "18"), "Body 360x240 17", 2),
    ],
    ids=["aperture", "focal length", "lens", "body"],
)
def test_what_decides_vignetting_makes_a_camera(tmp_path, tag, values, name, bodies):
    corners = [(0.5, 0.9)[lens] for lens in TAKEN_BY]
    beach = Beach(tmp_path, PLACES, corners=corners)
    retag(beach, [{tag: values[lens]} for lens in TAKEN_BY])
    make_photo_set.write_model(beach.model, beach.places, [1] * len(PLACES))
    for options in ("--colmap", beach.model), ():
        fitted = Fitted(beach.photos, *options)
        assert len(fitted.cameras) == 2
        assert len({str(camera["crf"]) for camera in fitted.cameras.values()}) == bodies
        found = [fitted.corner_of(photo) for photo in beach.places]
        assert found == pytest.approx(corners, abs=0.05)
    assert fitted.images["00.png"]["camera"] == name


def test_a_zoom_at_another_setting_for_each_photo_has_few_cameras(tmp_path):
    draw = random.Random(0).uniform
    tags = [{Tag.FocalLength: draw(24, 35), Tag.FNumber: draw(4, 5.6)} for _ in PLACES]
    corners = [0.6 + 0.2 * math.log2(own[Tag.FNumber] / 4) for own in tags]
    beach = Beach(tmp_path, PLACES, corners=corners)
    retag(beach, tags)
    fitted = Fitted(beach.photos, "--colmap", beach.model)
    assert (2 <= len(fitted.cameras) <= 5, fitted.summary["warnings"]) == (True, [])
    assert len({str(camera["crf"]) for camera in fitted.cameras.values()}) == 1
    assert [fitted.corner_of(name) for name in beach.places] == pytest.approx(corners, abs=0.08)


def test_on_a_tripod_a_wide_aperture_is_brought_to_the_narrowest(tmp_path):
    beach = Beach(tmp_path, [(0, 0)] * 4, corners=[0.5, 1, 0.5, 1])
    retag(beach, [{Tag.FNumber: number} for number in (2.0, 8.0, 2.0, 8.0)])
    fitted = Fitted(beach.photos)
    found = [fitted.corner_of(name) for name in beach.places]
    assert found == pytest.approx([0.5, 1, 0.5, 1], abs=0.04)


@pytest.mark.parametrize("has_model", [False, True])
def test_undistorted_photos_of_slightly_different_sizes_are_one_camera(tmp_path, has_model):
    beach = Beach(tmp_path, PLACES, corners=[0.84] * len(PLACES))
    sizes = [(WIDTH - index % 4, HEIGHT - index // 4 % 2) for index in range(len(PLACES))]
    for name, size in zip(beach.places, sizes, strict=True):
        with Image.open(beach.photos / name) as photo:
            photo.crop((0, 0, *size)).save(beach.photos / name, exif=photo.getexif())
    ids = [1 + sizes.index(size) for size in sizes]
    make_photo_set.write_model(beach.model, beach.places, ids)
    lines = {
        f"{id} PINHOLE {w} {h} 400 400 180 120\n" for id, (w, h) in zip(ids, sizes, strict=True)
    }
    (beach.model / "cameras.txt").write_text("".join(lines))
    fitted = Fitted(beach.photos, *(["--colmap", beach.model] if has_model else []))
    assert len(fitted.cameras) == 1
    assert fitted.corner_of("00.png") == pytest.approx(0.84, abs=0.03)


def test_a_rig_without_exif_has_a_camera_in_each_folder(tmp_path):
    names = [f"cam{lens + 1}/{index:02}.png" for index, lens in enumerate(TAKEN_BY)]
    corners = [(0.5, 0.9)[lens] for lens in TAKEN_BY]
    beach = Beach(tmp_path, PLACES, corners=corners, has_exif=False, names=names)
    make_photo_set.write_model(beach.model, beach.places, range(1, len(PLACES) + 1))
    for options in ("--colmap", beach.model), ():
        fitted = Fitted(beach.photos, *options)
        assert list(fitted.cameras) == ["360x240 cam1/", "360x240 cam2/"]
        assert [fitted.corner_of(name) for name in names] == pytest.approx(corners, abs=0.04)


@pytest.mark.parametrize("folders", [2, 6])
def test_folders_do_not_split_a_named_body_nor_into_pairs(tmp_path, folders):
    names = [f"{100 + index % folders}MEDIA/{index:02}.png" for index in range(len(PLACES))]
    beach = Beach(tmp_path, PLACES, names=names)
    if folders == 2:
        retag(beach, [{}] * len(PLACES))
    assert len(Fitted(beach.photos).cameras) == 1


@pytest.mark.parametrize("sign", ["tag", "seam", "none"])
def test_a_panorama_of_the_whole_sphere_gets_no_vignetting(tmp_path, sign):
    light = make_photo_set.beach(720, 240)
    # Darker away from the middle, which would pass for vignetting.
    shade = 1 - 0.3 * torch.linspace(-1, 1, 480).square()[:, None]
    (tmp_path / "photos").mkdir()
    for index, stops in enumerate([0, -0.6, 0.4]):
        if sign == "seam":
            view = light[:, :480].roll(60 + 70 * index, 1)
        else:
            view = light[:, 70 * index :][:, :480]
        photo = Image.fromarray(expose(view * shade, stops, 0, 0).numpy())
        xmp = SPHERE if sign == "tag" else b""
        photo.save(tmp_path / f"photos/{index}.jpg", quality=95, xmp=xmp)
    fitted = Fitted(tmp_path / "photos")
    (camera,) = fitted.cameras.values()
    assert np.any(camera["vignetting"]) == (sign == "none")
    assert not any("vignetting" in warning for warning in fitted.summary["warnings"])
    assert fitted.images["1.jpg"]["exposure"] < fitted.images["0.jpg"]["exposure"] - 0.3


@pytest.mark.parametrize("source", ["colmap", "features", "tripod"])
def test_the_surround_of_a_circular_fisheye_takes_no_part(tmp_path, source):
    close = [(x, y) for y in (0, 40, 80) for x in (0, 60, 120)]
    beach = Beach(tmp_path, [(0, 0)] * 5 if source == "tripod" else close)
    x, y = np.meshgrid(*(np.arange(side) + 0.5 - side / 2 for side in SIZE))
    inside = np.clip((HEIGHT / 2 - np.hypot(x, y)) / 5, 0, 1)[..., None]
    for name in beach.places:
        with Image.open(beach.photos / name) as photo:
            circle = inside * pixels(beach.photos / name) + (1 - inside) * 11
            Image.fromarray(circle.round().astype(np.uint8)).save(
                photo.filename, exif=photo.getexif()
            )
    fitted = Fitted(beach.photos, *(["--colmap", beach.model] if source == "colmap" else []))
    assert fitted.summary["fit"]["source"] == source
    assert fitted.exposure_error(beach.stops) < 0.06
    disagreement = fitted.summary["fit"]["disagreement"]
    assert disagreement["after"] < 0.1 * disagreement["before"]
