"""Start a Python subprocess that imports the same packages as this process."""

import os
import subprocess
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any


@contextmanager
def start_python_process(*arguments: str | Path, **settings: Any) -> Iterator[subprocess.Popen[bytes]]:
    """Run the interpreter with `arguments` until the `with` block exits. `settings` are passed to `Popen`."""
    # With -P and PYTHONPATH, it imports from this process's sys.path, not the working directory.
    environment = os.environ | {"PYTHONPATH": os.pathsep.join(map(str, sys.path))}
    with subprocess.Popen([sys.executable, "-P", *arguments], env=environment, **settings) as process:
        try:
            yield process
        finally:
            process.kill()
