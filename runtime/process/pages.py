"""What Linux says of the pages behind a mapped file."""

import re
from pathlib import Path

from stepwell.runtime.memory import HUGE_PAGE, Array, address_of

_SETTING = Path("/sys/kernel/mm/transparent_hugepage/enabled")
_MAPPINGS = Path("/proc/self/smaps")


def lacks_huge_pages(mapped: Array) -> bool:
    """Whether most of a whole mapping is on small pages, though a copy could be on huge ones."""
    try:
        if "[never]" in _SETTING.read_text():
            return False
        mapped[::HUGE_PAGE].max()  # a page is listed once it has been touched
        own = _MAPPINGS.read_bytes().partition(b"\n%08x-" % address_of(mapped))[2]
    except OSError:
        return False
    kibibytes = re.findall(rb"PmdMapped: *(\d+) kB", own.partition(b"VmFlags")[0])
    return bool(kibibytes) and 1024 * sum(map(int, kibibytes)) < mapped.size // 2
