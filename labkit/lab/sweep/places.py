"""Where jobs run. Each place yields a job and its outcome as soon as it ends."""

import os
from collections.abc import Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor, as_completed
from importlib.util import find_spec
from pathlib import Path
from queue import SimpleQueue

import joblib

from labkit.lab.sweep.jobs import Job, Outcome
from labkit.paths import StrPath

_RETRIES = 3  # after a worker or its node dies. A notebook's own error is not retried.


def here(jobs: Sequence[Job], cpus: int, gpus: int) -> Iterator[tuple[Job, Outcome]]:
    """As many at once as this machine's processors and GPUs allow, and at least one."""
    shares = _share_gpus(gpus) if gpus else [""] * len(jobs)
    free: SimpleQueue[str] = SimpleQueue()
    for share in (shares := shares[: max(1, joblib.cpu_count() // cpus)]):
        free.put(share)

    def run(job: Job) -> tuple[Job, Outcome]:
        devices = free.get()
        try:
            return job, job.run(cpus, devices)
        finally:
            free.put(devices)

    pool = ThreadPoolExecutor(len(shares))
    try:
        # The list is not kept, so that an archive is freed once it is stored.
        yield from (future.result() for future in as_completed([pool.submit(run, job) for job in jobs]))
    finally:
        pool.shutdown(cancel_futures=True)


def on_ray(
    jobs: Sequence[Job], cpus: int, gpus: int, address: str, working_dir: StrPath | None
) -> Iterator[tuple[Job, Outcome]]:
    if not find_spec("ray"):
        raise ValueError("An address needs Ray. Install labkit with its ray extra, here and on every node.")
    os.environ.setdefault("RAY_USAGE_STATS_ENABLED", "0")
    import ray

    sent = {"working_dir": str(Path(working_dir).expanduser())} if working_dir else {}
    with ray.init(address, runtime_env=sent, logging_level="warning"):
        task = ray.remote(num_cpus=cpus, num_gpus=gpus, max_retries=_RETRIES)(_run)
        waiting = {task.remote(job, cpus, None if gpus else ""): job for job in jobs}
        while waiting:
            [done], _ = ray.wait(list(waiting))
            try:
                outcome = ray.get(done)
            except ray.exceptions.RayError as error:
                outcome = Outcome(f"{type(error).__name__}: {str(error).strip().splitlines()[-1]}")
            yield waiting.pop(done), outcome


def _run(job: Job, cpus: int, devices: str | None) -> Outcome:
    return job.run(cpus, devices)


def _share_gpus(gpus: int) -> list[str]:
    import torch

    count = torch.cuda.device_count()
    if gpus > count:
        raise ValueError(f"Each job asks for {gpus} GPUs, and this machine has {count}.")
    names = os.environ.get("CUDA_VISIBLE_DEVICES", ",".join(map(str, range(count)))).split(",")
    return [",".join(names[first : first + gpus]) for first in range(0, count - gpus + 1, gpus)]
