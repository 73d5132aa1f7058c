from pathlib import Path

BUILD = Path(__file__).parents[2] / "build/tool"
TOOL = BUILD / "onepass-isp"
