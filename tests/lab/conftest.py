import subprocess
import sys
from pathlib import Path

import pytest


@pytest.fixture
def command(tmp_path):
    """Run one of this environment's programs in a scratch folder."""

    def run(program, *arguments):
        line = [Path(sys.executable).with_name(program), *map(str, arguments)]
        return subprocess.run(line, cwd=tmp_path, capture_output=True, text=True)

    return run
