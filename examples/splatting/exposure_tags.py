"""Reads a photo's exposure from its EXIF, by the same rules as onepass-isp."""

import numpy as np
from PIL import ExifTags, Image

_SATURATED_ISO = 65535  # the usual tag has 16 bits, and a higher ISO goes in one of the others
_ISO_TAGS = "ISOSpeedRatings", "StandardOutputSensitivity", "RecommendedExposureIndex", "ISOSpeed"


def exposure_in(exif: Image.Exif) -> list[float | None]:
    """The shutter time, ISO and f-number, as far as they are known."""
    # onepass-isp has evened such photos out, whatever their exposure tags say.
    if str(exif.get(ExifTags.Base.ProcessingSoftware)).startswith("onepass-isp"):
        return [None, None, None]
    tags = {**exif, **exif.get_ifd(ExifTags.IFD.Exif)}

    def within(name: str, least: float, most: float) -> float | None:
        """Values come as fractions, lists, 0/0 and worse."""
        try:
            number = float(np.ravel(np.array(tags[ExifTags.Base[name]], dtype=float))[0])
        except (TypeError, ValueError, LookupError, ZeroDivisionError):
            return None
        return number if least <= number <= most else None

    # APEX values are in stops of light taken away, and cameras write 0 for "unknown".
    shutter, aperture = within("ShutterSpeedValue", -16, 23), within("ApertureValue", -2, 18)
    speeds = (within(name, 1, 1e7) for name in _ISO_TAGS)
    return [
        within("ExposureTime", 1e-7, 1e5) or (2**-shutter if shutter else None),
        next((iso for iso in speeds if iso not in (None, _SATURATED_ISO)), None),
        within("FNumber", 0.5, 512) or (2 ** (aperture / 2) if aperture else None),
    ]
