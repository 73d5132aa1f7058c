"""What lies among photos: other formats of one shot, a scene's other pictures, and sidecars."""

import json
import os
import shutil

import numpy as np
import pytest
from PIL import Image

from assets.make_photo_set import places_on_grid
from clips import numbered, write_clip
from heif_files import heic
from photo_tool import (
    SOME_SKIPPED,
    Beach,
    contents,
    correct,
    needs_tool,
    pixels,
    run,
    write_calibration,
)
from raw_files import write_dng

pytestmark = needs_tool


def make_pictures(folder, *names):
    for index, name in enumerate(names):
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        Image.new("RGB", (8 + index, 8), "grey").save(folder / name)
    return folder


def pictures_in(folder):
    return sorted(contents(folder))


def test_a_picture_that_cannot_be_read_is_named(tmp_path):
    photos = make_pictures(tmp_path / "in", "a.jpg", "b.gif", "c.BMP", "d.ppm")
    for name in "e.jxl", "f.psd", "g.heic", "h.dng", "i.mp4", "j.braw":
        (photos / name).write_bytes(b"not what it seems" * 9)
    summary = correct(photos, tmp_path, ["a.jpg"], code=SOME_SKIPPED)
    assert [entry["photo"] for entry in summary["skipped"]] == sorted(contents(photos))[1:]


def test_what_a_phone_and_a_camera_write_is_read_together(tmp_path):
    photos = make_pictures(tmp_path / "in", "pair.jpg")
    (photos / "live.HEIC").write_bytes(heic(numbered(1)[0].copy()))
    for name in "pair.dng", "alone.dng":
        write_dng(photos / name, np.full((64, 96, 3), 0.1))
    shutil.copy(write_clip(photos / "film.mp4", numbered(5, [2])), photos / "live.MOV")
    names = ["alone.dng", "film_000002.jpg", "live.HEIC", "pair.dng", "pair.jpg"]
    assert "live.MOV" in correct(photos, tmp_path, names)["warnings"][0]
    written = contents(tmp_path / "out")
    outputs = ["alone.tif", "film_000002.jpg", "live.HEIC", "pair.dng.tif", "pair.jpg"]
    assert sorted(written) == outputs
    # Nothing was to change, but a raw file's bytes are no TIFF picture.
    assert written["pair.jpg"] == (photos / "pair.jpg").read_bytes()
    assert written["alone.tif"] != (photos / "alone.dng").read_bytes()

    # A calibration of the outputs, as a trainer would write it, names the originals too.
    correct(photos, tmp_path, outputs, options=["--force"])
    summary = run("fit", tmp_path, "-o", tmp_path / "fit.json")
    assert "out/pair.dng.tif" in summary["warnings"][0]
    assert summary["fit"]["photos"] == len(names)


def test_only_the_photos_of_a_scene_change(tmp_path):
    scene = tmp_path / "scene"
    beach = Beach(scene, places_on_grid(2, 2))
    others = ["depths", "images_2", "input", "masks"]
    for other in others:
        shutil.copytree(beach.photos, scene / other)
    make_pictures(scene, "preview.jpg")
    summary = run("correct", scene, "-o", tmp_path / "out", "--colmap", scene)
    assert (summary["fit"]["source"], summary["fit"]["photos"]) == ("colmap", 4)
    assert summary["warnings"][0].endswith("depths/, images_2/, input/, masks/, preview.jpg")
    assert pictures_in(tmp_path / "out") == [f"images/{name}" for name in beach.places]
    assert beach.mismatch(tmp_path / "out/images") < 2

    run("fit", scene, "-o", tmp_path / "fit.json", "--colmap", scene)
    copies = scene / "images_2", "-o", tmp_path / "out/images_2"
    run("correct", *copies, "--calibration", tmp_path / "fit.json")
    assert beach.mismatch(tmp_path / "out/images_2") < 2


def test_maps_are_told_from_photos_without_a_model(tmp_path):
    photos = ["a.jpg", "b_mask.png", "depth_of_field/a.jpg", "images/c.jpg", "images_2/d.jpg"]
    photos += ["normal/a.jpg"]
    maps = "a_depth_0001.png", "a.mask.png", "Sky_Masks/a.png", "x/depth_2/a.png", "images_4/c.png"
    folder = make_pictures(tmp_path / "in", *photos, *maps)
    (warning,) = correct(folder, tmp_path, photos)["warnings"]
    assert warning.endswith("Sky_Masks/, a.mask.png, a_depth_0001.png, images_4/, x/depth_2/")
    assert pictures_in(tmp_path / "out") == photos


def test_photos_of_one_shot_keep_their_own_names_and_looks(tmp_path):
    stops = {"a.jpg": -1, "a.png": 0, "A.webp": 1, "b.png": 2}
    photos = make_pictures(tmp_path / "in", *stops)
    looks = {name: {"exposure": exposure} for name, exposure in stops.items()}
    saved = "--calibration", write_calibration(tmp_path / "c.json", looks)
    run("undo", photos, "-o", photos, *saved)
    linear = ["A.webp.exr", "a.jpg.exr", "a.png.exr", "b.exr"]
    assert pictures_in(photos) == sorted([*stops, *linear])
    assert (
        "earlier outputs" in run("undo", photos, "-o", tmp_path / "linear", *saved)["warnings"][0]
    )

    run("apply", tmp_path / "linear", "-o", tmp_path / "back", *saved, "--format", "png")
    for name in linear:
        back = pixels(tmp_path / "back" / name.replace(".exr", ".png"))
        assert back.mean() == pytest.approx(128, abs=1.5)


def test_a_stray_byte_is_escaped_however_a_calibration_spells_the_name(tmp_path):
    name = os.fsdecode("été/".encode() + b"caf\xe9\xed\xa0\x80\xf0\x9f\x93\xb7.png")
    photos = make_pictures(tmp_path / "in", name)
    run("fit", photos, "-o", tmp_path / "fit.json")
    images = json.loads((tmp_path / "fit.json").read_text())["images"]
    assert list(images) == ["été/caf%E9%ED%A0%80📷.png"]
    correct(photos, tmp_path, ["%C3%A9t%C3%A9/caf%E9%ED%A0%80%F0%9F%93%B7.png"])
    assert pictures_in(tmp_path / "out") == [name]


def test_sidecars_that_stay_true_are_copied_and_the_others_named(tmp_path):
    photos = make_pictures(tmp_path / "in", "a.tif", "more/b.jpg")
    carried = ["a.TFW", "a.tif.aux.xml", "more/b.jpg.xmp", "more/b.xmp"]
    for name in *carried, "a.tif.ovr", "more/b.AAE", "notes.xmp":
        (photos / name).write_text(name)
    summary = correct(photos, tmp_path, ["a.tif", "more/b.jpg"], exposure=1)
    assert summary["warnings"][0].endswith(": a.tif.ovr, more/b.AAE")
    assert pictures_in(tmp_path / "out") == sorted([*carried, "a.tif", "more/b.jpg"])
    assert all((tmp_path / "out" / name).read_text() == name for name in carried)

    (tmp_path / "out/more/b.xmp").write_text("five stars")
    summary = correct(photos, tmp_path, ["a.tif", "more/b.jpg"], exposure=1, options=["--force"])
    assert [notice["photo"] for notice in summary["notices"]] == ["more/b.xmp"]
    assert (tmp_path / "out/more/b.xmp").read_text() == "five stars"

    summary = run("undo", photos, "-o", tmp_path / "linear", "--calibration", tmp_path / "c.json")
    assert "a.TFW" in summary["warnings"][0]
    assert pictures_in(tmp_path / "linear") == ["a.exr", "more/b.exr"]
