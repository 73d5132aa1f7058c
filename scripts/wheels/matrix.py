"""What the wheels are built for. A new series of torch or a new Python needs only an entry here."""

from argparse import ArgumentParser

PYTHONS = ("3.10", "3.11", "3.12", "3.13", "3.14", "3.15")

# Each series, with the Pythons that torch publishes it for. All use the same major version of CUDA.
SERIES = {
    "2.11": ("3.10", "3.11", "3.12", "3.13", "3.14"),
    "2.12": ("3.10", "3.11", "3.12", "3.13", "3.14"),
    "2.13": ("3.10", "3.11", "3.12", "3.13", "3.14"),
    "2.14": ("3.10", "3.11", "3.12", "3.13", "3.14"),
    "2.15": ("3.11", "3.12", "3.13", "3.14", "3.15"),
    "2.16": ("3.11", "3.12", "3.13", "3.14", "3.15"),
}

# Code for x.0 also runs on x.1 and up, and the PTX serves GPUs that are newer still.
ARCHITECTURES = ("7.5", "8.0", "9.0", "10.0", "12.0+PTX")

PLATFORM = "manylinux_2_28_x86_64"


def tag_of(python: str) -> str:
    return "cp" + python.replace(".", "")


def add_subset_options(parser: ArgumentParser) -> None:
    for option, choices in ("--python", PYTHONS), ("--torch", tuple(SERIES)):
        parser.add_argument(
            option,
            nargs="+",
            choices=choices,
            default=choices,
            metavar="VERSION",
            help=f"some of {', '.join(choices)}; by default all",
        )


def subset(parser: ArgumentParser, pythons: list[str], series: list[str]) -> dict[str, list[str]]:
    """For each of these Pythons, those of the series that exist for it."""
    wanted = [one for one in SERIES if one in series]
    plan = {python: [one for one in wanted if python in SERIES[one]] for python in pythons}
    for python in [python for python, found in plan.items() if not found]:
        print(f"Passing over Python {python}, which has no torch {' or '.join(series)}")
        del plan[python]
    if not plan:
        parser.error("none of these Pythons has any of these series of torch")
    return plan
