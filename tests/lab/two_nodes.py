"""Run labkit against a two-node Ray cluster, and kill one node in mid-job. Start it in a private network."""

import os
import subprocess
import sys
import time
from pathlib import Path

from ray.cluster_utils import Cluster

cluster, signs = Cluster(), Path(os.environ["SIGNS"])
(signs / "hold worker").touch()
nodes = {}
for name in ("head", "worker"):
    os.environ["NODE"] = name
    nodes[name] = cluster.add_node(
        num_cpus=1, node_ip_address="127.0.0.1", include_dashboard=False, object_store_memory=10**8
    )
try:
    labkit = Path(sys.executable).with_name("labkit")
    with subprocess.Popen([labkit, *sys.argv[1:], "--address", cluster.address]) as driver:
        while driver.poll() is None and "worker" not in [path.read_text() for path in signs.glob("ran *")]:
            time.sleep(0.2)
        cluster.remove_node(nodes["worker"], allow_graceful=False)
finally:
    cluster.shutdown()
sys.exit(driver.returncode)
