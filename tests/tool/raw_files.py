"""Makes small DNG files."""

import numpy as np

from photo_tool import XMP, reader

BLACK, WHITE = 256, 4095
NEUTRAL = np.array([0.5, 1, 0.625])  # what the sensor records of white
XYZ_TO_SRGB = [[3.2406, -1.5372, -0.4986], [-0.9689, 1.8758, 0.0415], [0.0557, -0.204, 1.057]]


def fractions(values):
    return [part for value in np.ravel(values) for part in (round(value * 10000), 10000)]


def write_dng(path, light, *, orientation=1, clips_at=WHITE):
    """`light` is linear sRGB, in which the sensor's green saturates at 1."""
    recorded = np.minimum(BLACK + light * NEUTRAL * (WHITE - BLACK), clips_at)
    rows, columns = np.indices(light.shape[:2])
    mosaic = recorded[rows, columns, rows % 2 + columns % 2].round().astype(np.uint16)
    about_the_shot = [
        (271, "s", 0, "Maker"),
        (272, "s", 0, "Body"),
        (274, "H", 1, orientation),
        (700, "B", len(XMP), XMP),
        (33434, "2I", 1, (1, 4)),
        (50706, "B", 4, (1, 4, 0, 0)),
        (50721, "2i", 9, fractions(NEUTRAL[:, None] * XYZ_TO_SRGB)),
        (50728, "2I", 3, fractions(NEUTRAL)),
        (50778, "H", 1, 21),
    ]
    about_the_sensor = [
        (33421, "H", 2, (2, 2)),
        (33422, "B", 4, (0, 1, 1, 2)),
        (50714, "H", 1, BLACK),
        (50717, "H", 1, WHITE),
    ]
    with reader("tifffile").TiffWriter(path) as file:
        preview = np.zeros((8, 8, 3), np.uint8)
        file.write(preview, subfiletype=1, subifds=1, extratags=about_the_shot, metadata=None)
        file.write(mosaic, photometric="cfa", extratags=about_the_sensor, metadata=None)
    return path
