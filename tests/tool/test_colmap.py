"""onepass-isp reads COLMAP's models as COLMAP writes them and as people edit them."""

import json
import shutil

import pytest
from PIL import ExifTags, Image

from assets.make_photo_set import places_on_grid, write_model
from photo_tool import Beach, error_of, needs_tool, reader, run

pytestmark = needs_tool

NAMES = ["left/a.png", "left/b.PNG", "right/a.png", "right/é.png"]


@pytest.fixture(scope="module")
def beach(tmp_path_factory):
    return Beach(tmp_path_factory.mktemp("beach"), places_on_grid(2, 2), names=NAMES)


@pytest.fixture
def fitted(beach, tmp_path):
    def fit(model):
        run("fit", beach.photos, "-o", tmp_path / "fit.json", "--colmap", model, "--force")
        return (tmp_path / "fit.json").read_text("utf-8")

    return fit


@pytest.fixture
def text_model(beach, tmp_path):
    return shutil.copytree(beach.model, tmp_path / "model")


def test_binary_models_of_every_lens_give_what_text_does(beach, fitted, tmp_path):
    pycolmap = reader("pycolmap")
    expected = fitted(beach.model)
    assert all(name in expected for name in NAMES)
    model = pycolmap.Reconstruction(beach.model)
    lenses = [lens for lens in pycolmap.CameraModelId.__members__.values() if lens.value >= 0]
    for camera_id, lens in enumerate(lenses, 2):
        model.add_camera(pycolmap.Camera.create_from_model_id(camera_id, lens, 400, 64, 48))
    for write in model.write_binary, model.write_text:
        folder = tmp_path / write.__name__
        folder.mkdir()
        write(folder)
        assert fitted(folder) == expected


def test_the_scene_folder_stands_for_its_model(beach, fitted):
    assert fitted(beach.model.parents[1]) == fitted(beach.model.parent) == fitted(beach.model)


@pytest.mark.parametrize(
    "edit",
    [
        lambda text: text.replace("\n", "\r\n"),
        lambda text: "\ufeff" + text,
        lambda text: text.rstrip(),
        lambda text: text + "\n\n",
        lambda text: text.replace("\n", "  \n"),
        lambda text: text.replace("left/", "left\\"),
    ],
    ids=["CRLF", "BOM", "no last newline", "blank lines", "trailing spaces", "backslashes"],
)
def test_text_as_editors_save_it(beach, fitted, text_model, edit):
    for file in text_model.iterdir():
        file.write_bytes(edit(file.read_text("utf-8")).encode())
    assert fitted(text_model) == fitted(beach.model)


@pytest.mark.parametrize("share", [0.3, 0.97])
@pytest.mark.parametrize(
    "name", ["cameras.bin", "images.bin", "points3D.bin", "images.txt", "points3D.txt"]
)
def test_a_truncated_model_is_named(beach, text_model, tmp_path, name, share):
    if name.endswith(".bin"):
        reader("pycolmap").Reconstruction(beach.model).write_binary(text_model)
    content = (text_model / name).read_bytes()
    (text_model / name).write_bytes(content[: int(share * len(content))])
    error = error_of("correct", beach.photos, "-o", tmp_path / "out", "--colmap", text_model)
    assert name in error
    assert "truncated" in error
    assert not (tmp_path / "out").exists()


@pytest.mark.parametrize("ending", ["\n", ""])
def test_a_thinned_list_of_points_is_read(beach, fitted, text_model, ending):
    file = text_model / "points3D.txt"
    file.write_text("\n".join(file.read_text().splitlines()[::3]) + ending)
    assert fitted(text_model) == fitted(beach.model)


def test_a_photo_deleted_from_the_list_of_images_is_matched_by_features(fitted, text_model):
    file = text_model / "images.txt"
    file.write_text("".join(file.read_text("utf-8").splitlines(keepends=True)[:-2]), "utf-8")
    assert [image.get("group") for image in json.loads(fitted(text_model))["images"].values()] == [
        None
    ] * 4


def test_of_several_models_the_largest_is_used(beach, fitted, tmp_path):
    write_model(tmp_path / "sparse/0", dict(list(beach.places.items())[:2]), [1, 1])
    shutil.copytree(beach.model, tmp_path / "sparse/1")
    assert fitted(tmp_path) == fitted(beach.model) != fitted(tmp_path / "sparse/0")


@pytest.mark.parametrize(
    ("orientation", "turn"),
    [(5, "TRANSPOSE"), (6, "ROTATE_90"), (7, "TRANSVERSE"), (8, "ROTATE_270")],
)
def test_a_model_of_upright_copies_serves_photos_stored_on_their_side(
    beach, tmp_path, orientation, turn
):
    photos = shutil.copytree(beach.photos, tmp_path / "photos")
    for name in NAMES:
        with Image.open(beach.photos / name) as photo:
            exif = photo.getexif()
            exif[ExifTags.Base.Orientation] = orientation
            photo.transpose(Image.Transpose[turn]).save(photos / name, exif=exif)
    summary = run("fit", photos, "-o", tmp_path / "fit.json", "--colmap", beach.model)
    assert summary["warnings"] == []
    disagreement = summary["fit"]["disagreement"]
    assert disagreement["after"] < 0.1 * disagreement["before"]


@pytest.mark.parametrize("change", ["upside down", "wider"])
def test_originals_that_may_differ_from_the_models_copies_are_matched_by_features(
    beach, tmp_path, change
):
    for name in NAMES:
        original = (tmp_path / "photos" / name).with_suffix(".tif")
        original.parent.mkdir(parents=True, exist_ok=True)
        with Image.open(beach.photos / name) as photo:
            if change == "wider":
                photo.crop((-4, 0, photo.width + 4, photo.height)).save(original)
            else:
                photo.rotate(180).save(original, tiffinfo={ExifTags.Base.Orientation: 3})
    summary = run("fit", tmp_path / "photos", "-o", tmp_path / "a.json", "--colmap", beach.model)
    assert "may be turned or cropped" in summary["warnings"][0]
    assert summary["fit"]["source"] == "features"
    disagreement = summary["fit"]["disagreement"]
    assert disagreement["after"] < 0.25 * disagreement["before"]


def test_lines_that_end_in_cr_alone_are_refused(beach, text_model, tmp_path):
    file = text_model / "images.txt"
    file.write_bytes(file.read_bytes().replace(b"\n", b"\r"))
    assert "CR alone" in error_of("fit", beach.photos, "-o", tmp_path / "a", "--colmap", text_model)


def test_a_model_of_other_photos_is_refused(beach, tmp_path):
    other = Beach(tmp_path, places_on_grid(2, 1))
    error = error_of("fit", other.photos, "-o", tmp_path / "fit.json", "--colmap", beach.model)
    assert error.startswith("no photo fits the COLMAP model, which has names such as left/a.png")
    error = error_of("fit", other.photos, "-o", tmp_path / "fit.json", "--colmap", other.photos)
    assert "is not a folder with a COLMAP model" in error


def test_shrunken_photos_use_the_model_and_a_missing_one_is_named(beach, tmp_path):
    for name in NAMES[:3]:
        (tmp_path / "small" / name).parent.mkdir(parents=True, exist_ok=True)
        with Image.open(beach.photos / name) as photo:
            photo.reduce(2).save(tmp_path / "small" / name, exif=photo.getexif())
    summary = run("fit", tmp_path / "small", "-o", tmp_path / "fit.json", "--colmap", beach.model)
    assert "the COLMAP model names photos that are missing: right/é.png" in summary["warnings"]
    disagreement = summary["fit"]["disagreement"]
    assert disagreement["after"] < 0.1 * disagreement["before"]
