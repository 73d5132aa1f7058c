"""Chooses a wheel's layer for the running torch.

A layer is the compiled code that depends on torch, with the record of what it was built for. A
wheel has one for each series, in lib/torch-SERIES. A build from source has only the package's own.
"""

from pathlib import Path

import torch

REBUILD_ADVICE = (
    "To build for this environment, run this in onepass's source, or with its URL in place of the "
    "dot:\n  pip install --force-reinstall --no-deps --no-cache-dir ."
)


def binary_series(version: str) -> str:
    """Patch releases share a binary interface; nightly and source builds share it with nothing."""
    release = version.partition("+")[0]
    return release.rpartition(".")[0] if release.replace(".", "").isdigit() else version


def matching_layer(package: Path) -> Path | None:
    """The folder to load from, or None if the package was built from source."""
    folders = (record.parent for record in package.glob("lib/torch-*/_build_info.py"))
    layers = {folder.name.removeprefix("torch-"): folder for folder in folders}
    if not layers:
        return None
    if layer := layers.get(binary_series(str(torch.__version__))):
        return layer
    series = sorted(layers, key=lambda name: [int(number) for number in name.split(".")])
    raise ImportError(
        f"This wheel of onepass was built for torch {', '.join(series)}, but this environment has "
        f"torch {torch.__version__}. Loading it could crash or leak memory. To use the wheel, "
        f"install one of those:\n  pip install 'torch=={series[-1]}.*'\n{REBUILD_ADVICE}"
    )
