"""Finds the files that a model names, and keeps it from naming any other."""

import os
from pathlib import Path


def find_beside(model: Path, location: str) -> str:
    """The real path, beside the model or its link's target. Empty if that is out of bounds."""
    if "\0" in location:
        return ""
    folders = Path(os.path.realpath(model.parent)), Path(os.path.realpath(model)).parent
    paths = [folder / location for folder in folders]
    real = os.path.realpath(next(filter(os.path.lexists, paths), paths[0]))
    return real if any(map(Path(real).is_relative_to, folders)) else ""
