"""A process's resident memory, from Linux's /proc."""

import re
from pathlib import Path


def resident(pid="self", field="VmRSS"):
    return int(re.search(rf"{field}:\s*(\d+) kB", Path(f"/proc/{pid}/status").read_text())[1]) << 10


def peak(pid="self"):
    return resident(pid, "VmHWM")
