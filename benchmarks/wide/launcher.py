"""Runs Python with a limit on CPU seconds, and prints its seconds, peak MB and exit status.

A child's peak memory starts from its parent's, so the parent has to be this small process.
"""

import resource
import subprocess
import sys

limit, *arguments = sys.argv[1:]
resource.setrlimit(resource.RLIMIT_CPU, (int(limit), int(limit)))
status = subprocess.call(
    [sys.executable, *arguments], stdout=subprocess.DEVNULL, stderr=subprocess.DEVNULL
)
usage = resource.getrusage(resource.RUSAGE_CHILDREN)
print(usage.ru_utime + usage.ru_stime, usage.ru_maxrss / 1024, status)
