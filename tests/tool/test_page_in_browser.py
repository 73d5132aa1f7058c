"""The HTML report, as Chromium shows it with no network."""

import base64
import io
import os
import shutil
from pathlib import Path

import numpy as np
import pytest
from PIL import ExifTags, Image, ImageOps

from photo_tool import SOME_SKIPPED, needs_tool, pixels, reader, run, write_calibration

pytestmark = needs_tool

PHOTO_SET = Path(__file__).parents[2] / "assets/photo_set"


class Browser:
    def __init__(self, driver):
        self.driver = driver

    def open(self, page):
        self.driver.get(Path(page).as_uri())

    def all(self, selector):
        return self.driver.find_elements("css selector", selector)

    def one(self, selector):
        return self.driver.find_element("css selector", selector)

    def values(self, selector, key="textContent"):
        script = "return [...document.querySelectorAll(arguments[0])].map(e => e[arguments[1]])"
        return self.driver.execute_script(script, selector, key)

    def pictures(self, selector):
        files = (base64.b64decode(source.split(",")[1]) for source in self.values(selector, "src"))
        return [pixels(io.BytesIO(file)) for file in files]

    def wait_for_a_frame(self):
        script = "requestAnimationFrame(() => requestAnimationFrame(arguments[0]))"
        self.driver.execute_async_script(script)


@pytest.fixture(scope="module")
def chromium():
    webdriver = reader("selenium.webdriver")
    if not (program := shutil.which("chromedriver")):
        pytest.skip("needs Debian's chromium-driver")
    options = webdriver.ChromeOptions()
    options.add_argument("--headless")
    options.add_argument("--window-size=1280,900")
    options.add_argument("--host-resolver-rules=MAP * ~NOTFOUND")
    options.add_argument("--disable-dev-shm-usage")
    if os.geteuid() == 0:
        options.add_argument("--no-sandbox")  # Chromium does not start as root otherwise
    options.set_capability("goog:loggingPrefs", {"browser": "ALL"})
    with webdriver.Chrome(options, webdriver.ChromeService(program)) as driver:
        yield driver


@pytest.fixture
def browser(chromium):
    yield Browser(chromium)
    # Script errors are logged, and so is any request that the page's own policy refuses.
    assert chromium.get_log("browser") == []


@pytest.fixture(scope="module")
def beach(tmp_path_factory):
    """The summaries of correcting and of fitting the sample photos."""
    folder = tmp_path_factory.mktemp("beach")
    common = PHOTO_SET / "images", "--colmap", PHOTO_SET
    return {
        "correct": run("correct", *common, "-o", folder / "out"),
        "fit": run("fit", *common, "-o", folder / "c.json"),
    }


def corrected(folder, looks, **options):
    calibration = write_calibration(folder / "c.json", looks)
    arguments = folder / "photos", "-o", folder / "out", "--calibration", calibration
    return run("correct", *arguments, **options)["report"]


@pytest.mark.parametrize("command", ["correct", "fit"])
def test_it_shows_each_photo_before_and_after(browser, beach, command):
    browser.open(beach[command]["report"])
    written = [Path(path) for path in beach["correct"]["written"]]
    assert browser.values(".card bdi") == [path.name for path in written]
    assert all(browser.values(".card img", "naturalWidth"))
    originals = [PHOTO_SET / "images" / path.name for path in written]
    for side, files in ("before", originals), ("after", written):
        shown = [picture.mean((0, 1)) for picture in browser.pictures(f".card [alt={side}]")]
        np.testing.assert_allclose(shown, [pixels(file).mean((0, 1)) for file in files], atol=1)


def test_it_shows_the_fit(browser, beach):
    browser.open(beach["fit"]["report"])
    browser.wait_for_a_frame()
    disagreement = beach["fit"]["fit"]["disagreement"]
    assert "{before:.3f} → {after:.3f}".format(**disagreement) in browser.values("#figures .value")
    exposures, tags = (path.get_attribute("d") for path in browser.all("#exposure-chart path"))
    assert (exposures.count("L"), tags.count("M")) == (8, 9)
    assert len(browser.all("#colour-chart path")) == len(browser.all(".camera path")) == 2
    assert browser.one("#overlap-map").is_displayed()
    assert "all linked" in browser.one("#overlap-note").text


def test_a_photo_leads_to_those_that_it_overlaps(browser, beach):
    browser.open(beach["correct"]["report"])
    browser.one(".card").click()
    assert browser.one("#detail-name").text == "beach_0.jpg"
    neighbour = browser.one("#detail .link")
    name = neighbour.text
    neighbour.click()
    assert browser.one("#detail-name").text == name != "beach_0.jpg"
    assert "beach_0.jpg" in browser.values("#detail .link")


def test_its_curves_are_the_calibrations(browser, tmp_path):
    (tmp_path / "photos").mkdir()
    Image.new("RGB", (40, 30), "grey").save(tmp_path / "photos/a.png")
    calibration = write_calibration(tmp_path / "c.json", {"a.png": {}}, falloff=-1, exponent=0.5)
    arguments = tmp_path / "photos", "-o", tmp_path / "out", "--calibration", calibration
    browser.open(run("correct", *arguments)["report"])
    (camera,) = browser.driver.execute_script("return run.cameras")
    along = np.linspace(0, 1, len(camera["response"][0]))
    corner_squared = 0.5**2 + 0.375**2
    np.testing.assert_allclose(camera["vignetting"], [1 - corner_squared * along**2] * 3, atol=1e-3)
    np.testing.assert_allclose(camera["response"], [along**0.5] * 3, atol=1e-3)
    assert "A corner gets 61% of the light" in browser.one("#camera-list").text


def test_names_stay_text_and_odd_photos_are_listed(browser, tmp_path):
    names = [
        "<!--<script>.png",
        "<img src=x onerror=alert(1)>.png",
        "@RUN@ &amp; \"'\\ ${x}.png",
        "a</script><b>.png",  # with a folder
        "שלום \u2028日本.png",
    ]
    for name in names:
        (tmp_path / "photos" / name).parent.mkdir(parents=True, exist_ok=True)
        Image.new("RGB", (8, 8), (40, 40, 40)).save(tmp_path / "photos" / name)
    (tmp_path / "photos/<i>cut.png").write_bytes(b"\x89PNG")
    looks = {name: {} for name in names} | {names[1]: {"exposure": -4}}
    browser.open(corrected(tmp_path, looks, code=SOME_SKIPPED))
    assert browser.values(".card bdi") == names
    assert browser.values("#concerns bdi") == ["<i>cut.png", names[1]]
    assert "brightened by" in browser.one("#concerns").text
    assert browser.all("b, i, img[src=x]") == []
    browser.one("#only-concerns").click()
    assert browser.values(".card bdi") == [names[1]]


def test_thumbnails_are_upright(browser, tmp_path):
    (tmp_path / "photos").mkdir()
    stored = Image.fromarray(np.uint8([[30, 70, 110], [150, 190, 230]]).repeat(8, 0).repeat(8, 1))
    files = [tmp_path / f"photos/{orientation}.jpg" for orientation in range(1, 9)]
    for file in files:
        exif = Image.Exif()
        exif[ExifTags.Base.Orientation] = int(file.stem)
        stored.save(file, exif=exif, quality=98)
    browser.open(corrected(tmp_path, {file.name: {} for file in files}))
    for file, shown in zip(files, browser.pictures(".card [alt=before]"), strict=True):
        with Image.open(file) as photo:
            np.testing.assert_allclose(shown[..., 0], ImageOps.exif_transpose(photo), atol=4)


def test_thousands_of_photos_are_shown_a_page_at_a_time(browser, tmp_path):
    (tmp_path / "photos").mkdir()
    Image.new("RGB", (8, 6), "grey").save(tmp_path / "photo.jpg")
    names = [f"{index:04}.jpg" for index in range(3000)]
    for name in names:
        shutil.copy(tmp_path / "photo.jpg", tmp_path / "photos" / name)
    browser.open(
        corrected(tmp_path, {name: {} for name in names} | {names[1234]: {"exposure": -1}})
    )
    assert browser.driver.execute_script("return document.querySelectorAll('*').length") < 1000
    browser.one("#photo-pages option:last-child").click()
    assert browser.values(".card bdi")[-1] == names[-1]
    browser.one("#order [value=brightened]").click()
    assert browser.values(".card bdi")[0] == names[1234]
    browser.one("#search").send_keys("2999")
    browser.one(".card").click()
    assert browser.one("#detail-name").text == names[-1]
