"""Augmentation presets for kinds of images."""

import tomllib
from pathlib import Path
from typing import Any

DOMAINS: dict[str, dict[str, Any]] = tomllib.loads(Path(__file__).with_suffix(".toml").read_text())
