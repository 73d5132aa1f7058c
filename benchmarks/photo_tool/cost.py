"""The processor time and memory of one run of a program."""

import json
import subprocess
import sys
import tempfile
from dataclasses import dataclass
from pathlib import Path
from typing import Any

# A child's peak memory starts from its parent's, so a small process stands between.
_METER = """
import resource, subprocess, sys
code = subprocess.call(sys.argv[1:])
usage = resource.getrusage(resource.RUSAGE_CHILDREN)
print(usage.ru_utime + usage.ru_stime, usage.ru_maxrss * 1024, file=sys.stderr)
sys.exit(code)
"""


@dataclass(frozen=True)
class Cost:
    seconds: float  # user and system, over all threads
    peak_bytes: int
    summary: dict[str, Any]

    @property
    def milliseconds_a_photo(self) -> float:
        return 1e3 * self.seconds / int(self.summary["fit"]["photos"])


def of_fitting(tool: Path, photos: Path) -> Cost:
    """With no model."""
    with tempfile.TemporaryDirectory() as work:
        command = [tool, "fit", photos, "-o", Path(work, "fit.json"), "--json"]
        result = subprocess.run(
            [sys.executable, "-c", _METER, *map(str, command)], capture_output=True, text=True
        )
    if result.returncode != 0:
        raise RuntimeError(f"{tool} failed:\n{result.stderr}")
    seconds, peak = result.stderr.splitlines()[-1].split()
    return Cost(float(seconds), int(peak), json.loads(result.stdout))
