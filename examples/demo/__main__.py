"""Shows onepass's camera model, losses, optimiser and photo tool at work."""

import argparse
import sys
from pathlib import Path

import torch
from PIL.Image import DecompressionBombError

from examples.demo.compare_speed import compare_speed
from examples.demo.correct_photos import TOOL, correct_photos
from examples.demo.folder import CORRECTED, MOSAICS, PICTURE, outputs_in
from examples.demo.recover_camera import load_photo, recover_camera
from examples.demo.train_on_text import train_on_text
from examples.outputs import Outputs
from onepass import _build_info


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m examples.demo", description=__doc__)
    parser.add_argument("--photo", type=Path, help="a photograph of your own")
    parser.add_argument("--output", type=Path, default=Path("output"), help="the pictures' folder")
    args = parser.parse_args()
    outputs = outputs_in(args.output.expanduser())
    path = args.photo and args.photo.expanduser()
    try:
        photo = load_photo(path)
    except (OSError, DecompressionBombError) as error:
        sys.exit(f"Cannot read the photo {args.photo}: {error}")
    if path and any(path.samefile(own) for own in outputs.found() if own.exists()):
        sys.exit(f"The photo {args.photo} would be overwritten; copy it elsewhere first")
    try:
        with outputs.claimed():
            failures = show(photo, outputs)
    except OSError as error:
        sys.exit(str(error))
    if failures:
        sys.exit(f"The demo failed: {', '.join(failures)}")


def show(photo: torch.Tensor, outputs: Outputs) -> list[str]:
    """Returns what went wrong."""
    picture, mosaics = outputs.folder / PICTURE, outputs.folder / MOSAICS
    if _build_info.CPU_ONLY_REASON:
        print(f"onepass was built for the CPU alone, because {_build_info.CPU_ONLY_REASON}.")
    is_gpu = torch.cuda.is_available() and not _build_info.CPU_ONLY_REASON
    device = torch.device("cuda" if is_gpu else "cpu")
    print("Running on", torch.cuda.get_device_name() if is_gpu else "the CPU")
    torch.manual_seed(0)

    print("\n1. Recovering a hidden camera from a photograph", flush=True)
    before, after = recover_camera(photo.to(device), outputs.draft / PICTURE)
    outputs.publish()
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
        first, last = correct_photos(outputs.draft / CORRECTED, outputs.draft / MOSAICS)
        outputs.publish(keeps_the_rest=True)
        print(f"The report is {outputs.folder / CORRECTED}.report.html")
        print(f"Overlaps differed by {first:.1f} levels, and now by {last:.1f}. Both: {mosaics}")
        checks["the photos do not agree to 4 levels"] = last < 4
    else:
        print("Left out, because the tool is not built. `make tool` builds it, or says why not.")
    return [message for message, passed in checks.items() if not passed]


if __name__ == "__main__":
    main()
