"""What `patch_trainer` tells its caller."""


class Report:
    """A line for each part of a trainer. A fallback that a step meets later gets one more."""

    def __init__(self, title: str, *, is_strict: bool, is_shown: bool) -> None:
        self._lines = [f"onepass, in {title}:"]
        self._is_strict, self._is_shown = is_strict, is_shown
        self._has_been_shown = False

    def __str__(self) -> str:
        return "\n  ".join(self._lines)

    def add(self, part: str, text: str) -> None:
        if (line := f"{part}: {text}") not in self._lines:
            self._lines.append(line)
            if self._has_been_shown:
                print(f"onepass: {line}", flush=True)

    def fall_back(self, part: str, reason: str) -> None:
        if self._is_strict:
            raise RuntimeError(
                f"onepass.integrations.transformers: strict is set, but the {part} would be left "
                f"as stock, because {reason}"
            )
        self.add(part, f"stock, because {reason}")

    def show(self) -> None:
        if self._is_shown:
            print(self, flush=True)
            self._has_been_shown = True
