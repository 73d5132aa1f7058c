"""Python and the photo tool take the same files, and refuse the rest in the same words."""

import json
import os
import threading

import pytest

from onepass.isp import PPISP, PPISPConfig
from photo_tool import error_of, needs_tool, run, write_calibration

NAME = "é/写真 😀.jpg"


@pytest.fixture
def path(tmp_path):
    path = write_calibration(tmp_path / "c.json", {"other": {}, NAME: {"exposure": 1.5}})
    path.write_bytes(json.dumps(json.loads(path.read_bytes()), ensure_ascii=False).encode())
    return path


def exposure_in(path):
    module = PPISP(1, 1, PPISPConfig(use_controller=False), device="cpu")
    module.load_calibration(path, [NAME])
    return module.exposure_params.item()


def lut_command(path):
    options = "--frame", NAME, "--size", 3, "--resolution", "16x9", "--force"
    return "lut", "--calibration", path, "-o", path.with_name("a.cube"), *options


def lut_of(path):
    run(*lut_command(path))
    return path.with_name("a.cube").read_bytes()


READERS = [exposure_in, pytest.param(lut_of, marks=needs_tool)]


def reformatted(text, **options):
    return json.dumps(json.loads(text), **options)


SAVED_AS = {
    "utf-8 with a mark": lambda text: text.encode("utf-8-sig"),
    "utf-16-le with a mark": lambda text: f"\ufeff{text}\r\n".encode("utf-16-le"),
    "utf-16-be with a mark": lambda text: f"\ufeff{text}".encode("utf-16-be"),
    "utf-16-le": lambda text: text.encode("utf-16-le"),
    "utf-16-be": lambda text: text.encode("utf-16-be"),
    "sorted and escaped": lambda text: reformatted(text, sort_keys=True, indent="\t").encode(),
    "other digits": lambda text: (
        text.replace(": 1.5", ": 15E-1").replace(": 1,", ": 1.0,").encode()
    ),
}


@pytest.mark.parametrize("read", READERS)
def test_a_file_reads_alike_however_it_was_saved(read, path):
    expected, text = read(path), path.read_text("utf-8")
    for name, save in SAVED_AS.items():
        path.write_bytes(save(text))
        assert read(path) == expected, name


@pytest.mark.parametrize("read", READERS)
def test_a_pipe_is_read(read, path):
    pipe = path.with_name("pipe")
    os.mkfifo(pipe)
    threading.Thread(target=pipe.write_bytes, args=[path.read_bytes()], daemon=True).start()
    assert read(pipe) == read(path)


def with_exposure(word):
    return lambda text: text.replace(": 1.5", f": {word}").encode()


EXPOSURE = f'images["{NAME}"].exposure'
SPOILED = [
    (with_exposure("NaN"), f"{EXPOSURE} is nan, expected a finite"),
    (with_exposure("Infinity"), f"{EXPOSURE} is inf, expected a finite"),
    (with_exposure("-1e999"), f"{EXPOSURE} is -inf, expected a finite"),
    (with_exposure("1" + "0" * 39), f"{EXPOSURE} is 1e+39, expected a finite float32"),
    (with_exposure('1, "exposure": 2'), f"{EXPOSURE} appears twice"),
    (with_exposure("1,5"), "not valid JSON: parse error at line 1, column"),
    (with_exposure("[" * 14), "nested more than 16 levels"),
    (lambda text: text.encode("cp1252", "replace"), "ill-formed UTF-8 byte"),
    (lambda text: text.encode("utf-16")[:-1], "is not UTF-16"),
    (lambda text: text.replace("é", "\ud800").encode("utf-16", "surrogatepass"), "is not UTF-16"),
    (lambda text: text.encode("utf-32"), "not valid JSON in UTF-8 or UTF-16"),
    (lambda text: text.replace("other", "\\ud800").encode(), "surrogate"),
    (lambda text: f"{text}\n\0{text}".encode(), "line 2 has a zero byte"),
    (lambda text: f"{text}\n{text}".encode(), "expected end of input"),
]


@pytest.mark.parametrize(("spoil", "cause"), SPOILED, ids=range(len(SPOILED)))
@pytest.mark.parametrize("has_tool", [False, pytest.param(True, marks=needs_tool)])
def test_a_spoiled_file_is_refused_with_its_cause(has_tool, spoil, cause, path):
    path.write_bytes(spoil(path.read_text("utf-8")))
    with pytest.raises(ValueError, match="Cannot load the calibration") as refusal:
        exposure_in(path)
    said = str(refusal.value).partition(f"{path}: ")[2]
    assert cause in said
    if has_tool:
        assert error_of(*lut_command(path)) == f"cannot read the calibration {path}: {said}"


@needs_tool
def test_the_tool_says_why_a_file_does_not_open(tmp_path):
    (tmp_path / "folder").mkdir()
    assert error_of(*lut_command(tmp_path / "absent")).endswith("No such file or directory")
    assert error_of(*lut_command(tmp_path / "folder")).endswith("Is a directory")


def test_a_module_loads_a_file_with_the_keys_of_a_fit(path):
    document = json.loads(path.read_bytes()) | {"look_stops": [0.25], "color_space": "sRGB"}
    document["cameras"]["only"]["size"] = [640, 480]
    path.write_text(json.dumps(document))
    assert exposure_in(path) == 1.5
