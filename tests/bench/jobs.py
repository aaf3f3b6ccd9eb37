"""The job function of `test_workers.py`, which its worker processes import."""

import os
import time


def run_job(job):
    print(f"started {job}", flush=True)
    if job == "raise":
        raise ValueError("first line\nsecond line")
    if job == "crash":
        os._exit(3)
    if job.startswith("hang"):
        time.sleep(600)
    return os.getpid()
