"""Links object files into this process, with no system linker."""

from collections.abc import Sequence

from stepwell.runtime.cpu import elf
from stepwell.runtime.cpu.orc import OrcImage
from stepwell.runtime.cpu.x86_image import X86Image


class LinkedCode:
    """ORC would bring 40 MB of libLLVM into memory, which is more than many a model takes."""

    def __init__(self, objects: Sequence[bytes]) -> None:
        self._image = X86Image(objects) if all(map(elf.is_x86_64, objects)) else OrcImage(objects)

    def address(self, symbol: str) -> int:
        """Where `symbol` is, for as long as this object lives."""
        return self._image.address(symbol)
