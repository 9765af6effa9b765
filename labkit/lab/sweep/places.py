"""Where jobs run. Each place yields a job and its outcome as soon as it ends."""

import os
from collections.abc import Generator, Sequence
from concurrent.futures import FIRST_COMPLETED, ThreadPoolExecutor, wait
from importlib.util import find_spec
from pathlib import Path
from queue import SimpleQueue
from threading import Event

import joblib

from labkit.lab.sweep.jobs import Job, JobResult
from labkit.paths import StrPath

_RETRIES = 3  # after a worker or its node dies. A notebook's own error is not retried.
Ended = Generator[tuple[Job, JobResult], None, None]


def here(jobs: Sequence[Job], cpus: int, gpus: int) -> Ended:
    """As many at once as this machine's processors and GPUs allow, and at least one."""
    shares = _share_gpus(gpus) if gpus else [""] * len(jobs)
    free: SimpleQueue[str] = SimpleQueue()
    for share in (shares := shares[: max(1, joblib.cpu_count() // cpus)]):
        free.put(share)

    def run(job: Job) -> tuple[Job, JobResult]:
        devices = free.get()
        try:
            return job, job.run(cpus, devices, stop)
        finally:
            free.put(devices)

    pool, stop = ThreadPoolExecutor(len(shares)), Event()
    try:
        waiting = {pool.submit(run, job) for job in jobs}
        while waiting:
            # Once polars is imported, Ctrl-C no longer breaks into a wait, so each must be short.
            done, waiting = wait(waiting, 0.2, FIRST_COMPLETED)
            yield from (future.result() for future in done)
    finally:
        pool.shutdown(wait=False, cancel_futures=True)
        stop.set()
        pool.shutdown()


def on_ray(jobs: Sequence[Job], cpus: int, gpus: int, address: str, working_dir: StrPath | None) -> Ended:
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
                outcome = JobResult(f"{type(error).__name__}: {str(error).strip().splitlines()[-1]}")
            yield waiting.pop(done), outcome


def _run(job: Job, cpus: int, devices: str | None) -> JobResult:
    return job.run(cpus, devices, Event())


def _share_gpus(gpus: int) -> list[str]:
    import torch

    count = torch.cuda.device_count()
    if gpus > count:
        raise ValueError(f"Each job asks for {gpus} GPUs, and this machine has {count}.")
    names = os.environ.get("CUDA_VISIBLE_DEVICES", ",".join(map(str, range(count)))).split(",")
    return [",".join(names[first : first + gpus]) for first in range(0, count - gpus + 1, gpus)]
