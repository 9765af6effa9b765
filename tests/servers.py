"""Real model servers, on loopback."""

import socket
import subprocess
import sys
import time
from contextlib import contextmanager
from pathlib import Path

TRANSFORMERS = [Path(sys.executable).with_name("transformers"), "serve", "--device", "cpu"]


@contextmanager
def serving(command, folder):
    with socket.create_server(("127.0.0.1", 0)) as free:
        port = free.getsockname()[1]
    command = [*command, "--host", "127.0.0.1", "--port", str(port), "--dtype", "float32"]
    with (folder / "log").open("w") as log, subprocess.Popen(command, stdout=log, stderr=log) as process:
        try:
            for _ in range(2400):
                assert process.poll() is None, (folder / "log").read_text()[-3000:]
                with socket.socket() as probe:
                    if probe.connect_ex(("127.0.0.1", port)) == 0:
                        break
                time.sleep(0.25)
            yield f"http://127.0.0.1:{port}/v1"
        finally:
            process.terminate()
