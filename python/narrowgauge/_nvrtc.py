"""Finds the copy of NVRTC that the `cuda` extra installs."""

import importlib.util
from pathlib import Path

from narrowgauge import _core


def use_wheel() -> None:
    """Tells the library where the wheel is, if it is installed. Nothing is loaded yet."""
    nvidia = importlib.util.find_spec("nvidia")
    for root in (nvidia and nvidia.submodule_search_locations) or []:
        folder = Path(root, "cu13", "lib")
        if (folder / "libnvrtc.so.13").exists():
            _core.set_nvrtc_folder(folder)
            return
