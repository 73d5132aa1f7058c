"""Runs clang-tidy on each file, unless it has passed before with the same inputs.

The inputs are clang-tidy's version and settings, the flags, the file and every header that it read.
Paths count from the current folder, so checkouts share their results. A failure is never recorded.
"""

import argparse
import hashlib
import json
import os
import re
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from functools import cache
from pathlib import Path
from tempfile import NamedTemporaryFile

HEADER_LINE = re.compile(r"^\.+ (.*)\n", re.M)  # as -H prints them
KEPT_VERSIONS = 4


def digest(*parts: object) -> str:
    return hashlib.sha256(json.dumps(parts).encode()).hexdigest()


@cache
def digest_of_file(name: str) -> str | None:
    return hashlib.sha256(Path(name).read_bytes()).hexdigest() if Path(name).is_file() else None


def output_of(*command: str) -> str:
    return subprocess.check_output(command, text=True)


def portable(text: str) -> str:
    return text.replace(f"{Path.cwd()}/", "")


class Checker:
    def __init__(self, folder: Path, flags: list[str]) -> None:
        self.folder, self.flags = folder, flags
        own = output_of("git", "ls-files", "--cached", "--others", "--exclude-standard")
        self.own_files = sorted(own.splitlines())
        # Reading them now keeps an edit during the run from being recorded as checked.
        digests = {name: digest_of_file(name) for name in self.own_files}
        self.settings = (
            output_of("clang-tidy", "--version"),
            digest_of_file(__file__),
            [(name, digests[name]) for name in digests if Path(name).name == ".clang-tidy"],
            [portable(flag) for flag in flags],
        )

    def state_of(self, headers: list[str]) -> str:
        # A new file with a header's name may be found in its place.
        names = {header.rpartition("/")[2] for header in headers}
        namesakes = [name for name in self.own_files if name.rpartition("/")[2] in names]
        return digest(namesakes, [(header, digest_of_file(header)) for header in headers])

    def check(self, source: str) -> str:
        """Returns "unchanged", "passed" or "failed"."""
        passes = self.folder / digest(self.settings, source)
        passes.mkdir(parents=True, exist_ok=True)
        records = sorted(passes.glob("*.txt"), key=lambda record: -record.stat().st_mtime)
        for record in records:
            if record.stem == self.state_of(record.read_text().splitlines()):
                record.touch()
                return "unchanged"

        command = ["clang-tidy", "--quiet", source, "--", *self.flags, "-H"]
        result = subprocess.run(command, capture_output=True, text=True, check=False)
        if result.returncode != 0:
            print(result.stdout + HEADER_LINE.sub("", result.stderr), end="", flush=True)
            return "failed"
        read = sorted({source, *HEADER_LINE.findall(portable(result.stderr))})
        with NamedTemporaryFile("w", dir=passes, delete=False) as pending:
            pending.write("\n".join(read))
        Path(pending.name).replace(passes / f"{self.state_of(read)}.txt")
        for record in records[KEPT_VERSIONS - 1 :]:
            record.unlink(missing_ok=True)
        return "passed"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, epilog="Reads the files' names on stdin.")
    parser.add_argument("results", type=Path, help="the folder that records what has passed")
    parser.add_argument("flags", nargs=argparse.REMAINDER, help="the compiler's flags")
    arguments = parser.parse_args()
    checker = Checker(arguments.results, arguments.flags)
    with ThreadPoolExecutor(len(os.sched_getaffinity(0))) as pool:
        outcomes = list(pool.map(checker.check, sys.stdin.read().splitlines()))
    counts = (f"{outcomes.count(kind)} {kind}" for kind in ("unchanged", "passed", "failed"))
    print(f"clang-tidy: {', '.join(counts)}")
    sys.exit("failed" in outcomes)


if __name__ == "__main__":
    main()
