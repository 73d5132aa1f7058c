"""Shows onepass's three kernel families and its photo tool at work."""

import argparse
import sys
from pathlib import Path

import torch
from PIL.Image import DecompressionBombError

from examples.demo.compare_speed import compare_speed
from examples.demo.correct_photos import TOOL, correct_photos
from examples.demo.recover_camera import load_photo, recover_camera
from examples.demo.train_on_text import train_on_text
from onepass import _build_info


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m examples.demo", description=__doc__)
    parser.add_argument("--photo", type=Path, help="a photograph of your own")
    parser.add_argument("--output", type=Path, default=Path("output"), help="the pictures' folder")
    args = parser.parse_args()
    picture = args.output / "camera.png"
    try:
        photo = load_photo(args.photo and args.photo.expanduser())
    except (OSError, DecompressionBombError) as error:
        sys.exit(f"Cannot read the photo {args.photo}: {error}")
    mosaics, corrected = args.output / "photo_set.png", args.output / "photo_set"
    if args.photo and any(
        args.photo.resolve().is_relative_to(path.resolve())
        for path in (picture, mosaics, corrected)
    ):
        sys.exit(f"The photo {args.photo} would be overwritten; copy it elsewhere first")
    args.output.mkdir(parents=True, exist_ok=True)

    if _build_info.CPU_ONLY_REASON:
        print(f"onepass was built for the CPU alone, because {_build_info.CPU_ONLY_REASON}.")
    is_gpu = torch.cuda.is_available() and not _build_info.CPU_ONLY_REASON
    device = torch.device("cuda" if is_gpu else "cpu")
    print("Running on", torch.cuda.get_device_name() if is_gpu else "the CPU")
    torch.manual_seed(0)

    print("\n1. Recovering a hidden camera from a photograph", flush=True)
    before, after = recover_camera(photo.to(device), picture)
    print(f"PSNR went from {before:.1f} dB to {after:.1f} dB. Before, after and target: {picture}")

    print("\n2. Training a next-word model on the Python language reference")
    losses = train_on_text(device)

    print("\n3. Wall time per call; the first two include backward")
    is_level = compare_speed(device)

    checks = {
        "the camera was not recovered to 40 dB": after > 40,
        "the loss did not fall": losses[-1] < losses[0],
        "memory grew": is_level,
    }

    print("\n4. Making nine overlapping photos agree, with onepass-isp", flush=True)
    if TOOL.exists():
        first, last = correct_photos(corrected, mosaics)
        print(f"Overlaps differed by {first:.1f} levels, and now by {last:.1f}. Both: {mosaics}")
        checks["the photos do not agree to 4 levels"] = last < 4
    else:
        print("Passed over, because the tool is not built. `make tool` builds it.")

    if failures := [message for message, passed in checks.items() if not passed]:
        sys.exit(f"The demo failed: {', '.join(failures)}")


if __name__ == "__main__":
    main()
