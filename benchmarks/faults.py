"""Puts jobs through two workers while the workers, the API and Redis are killed at random, and audits the outcome.

python -m benchmarks.faults [--jobs 200] [--seed 0] [--embedded]
"""

import argparse
import hashlib
import json
import random
import signal
import sys
import tempfile
import threading
import time
from collections import Counter
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack
from pathlib import Path
from typing import Any

import httpx
from prometheus_client.parser import text_string_to_metric_families

from tests.app import models
from tests.service.servers import S3, Postgres, free_port
from tests.service.setups import Setup

# Chance alone would now and then use up three attempts. That ends a job properly, but it is not what is audited here.
_SETTINGS = {"KILN_LEASE_SECONDS": 4, "KILN_MAX_ATTEMPTS": 50, "KILN_CONCURRENCY": 1}
_CLIENTS = 6
_SECONDS_PER_JOB = 60


class FaultRun:
    def __init__(self, setup: Setup, *, jobs: int, seed: int, seconds_per_round: float) -> None:
        self.faults: Counter[str] = Counter()
        self.ended: list[dict[str, Any]] = []
        self._setup, self._jobs, self._pause = setup, jobs, seconds_per_round
        self._random = random.Random(seed)
        self._deadline = time.monotonic() + _SECONDS_PER_JOB * jobs
        self._done, self._progress, self._had_a_round = threading.Event(), threading.Event(), threading.Event()
        self._port = str(free_port())
        self._api = setup.api("--port", self._port)
        self._workers = [setup.worker(**_SETTINGS) for _ in range(2)]
        self._http = setup.enter_context(httpx.Client(base_url=self._api.url, timeout=60, trust_env=False))

    def run(self) -> list[str]:
        """Returns what went wrong."""
        with ThreadPoolExecutor(1) as saboteur, ThreadPoolExecutor(_CLIENTS) as clients:
            sabotage = saboteur.submit(self._sabotage)
            try:
                self.ended = list(clients.map(self._compile, range(self._jobs)))
            finally:
                self._done.set()
                self._progress.set()
            sabotage.result()
        return self._audit()

    def _compile(self, number: int) -> dict[str, Any]:
        """Each tenth job repeats the one before, and so meets it in flight or in the cache."""
        if number == self._jobs - 1:  # However fast the jobs are, the run meets every fault.
            self._had_a_round.wait(self._deadline - time.monotonic())
        model = models.dense(self._setup.folder / f"models/{number}.onnx", rows=1 + number - (number % 10 == 9))
        form = {"data": {"target": json.dumps(models.HOST)}, "files": {"model": model.read_bytes()}}
        job = self._ask("POST", "/v1/jobs", headers={"Idempotency-Key": str(number)}, **form).json()
        while job["finished_at"] is None:
            job = self._ask("GET", f"/v1/jobs/{job['id']}?wait=10").json()
        self._progress.set()
        return job

    def _ask(self, method: str, path: str, **options: Any) -> httpx.Response:
        while time.monotonic() < self._deadline:
            try:
                if (response := self._http.request(method, path, **options)).status_code != 503:
                    return response.raise_for_status()
            except httpx.TransportError:
                pass
            time.sleep(0.2)
        raise TimeoutError(f"The run passed its time at {method} {path}.")

    def _sabotage(self) -> None:
        """Each round has every fault once, in a random order. A job must end before the next."""
        faults: dict[str, Callable[[], None]] = {"kill a worker": self._kill_worker, "kill the API": self._kill_api}
        if redis := self._setup.redis:
            faults |= {"kill Redis": self._kill_redis, "flush Redis": lambda: redis.ask("FLUSHALL")}
        while not self._done.is_set():
            for name in self._random.sample(list(faults), len(faults)):
                if self._done.wait(self._random.uniform(0, 2 * self._pause / len(faults))):
                    return
                faults[name]()
                self.faults[name] += 1
            self._progress.clear()
            self._had_a_round.set()
            if not self._done.is_set():
                self._progress.wait()

    def _kill_worker(self) -> None:
        self._workers.pop(self._random.randrange(2)).stop(signal.SIGKILL)
        self._workers.append(self._setup.worker(**_SETTINGS))

    def _kill_api(self) -> None:
        self._api.stop(signal.SIGKILL)
        self._api = self._setup.api("--port", self._port)

    def _kill_redis(self) -> None:
        self._setup.redis.stop()
        time.sleep(self._random.uniform(0, 1))
        self._setup.redis.start()

    def _audit(self) -> list[str]:
        listed, page = {}, {"next_cursor": ""}
        while (cursor := page["next_cursor"]) is not None:
            page = self._ask("GET", "/v1/jobs", params={"cursor": cursor} if cursor else {}).json()
            listed |= {job["id"]: job for job in page["jobs"]}
        wrong = [f"{job['id']} {fault}" for job in self.ended for fault in self._faults_of(job, listed.get(job["id"]))]
        metrics = text_string_to_metric_families(self._ask("GET", "/metrics").text)
        endings = sum(
            sample.value for family in metrics if family.name == "kiln_jobs_ended" for sample in family.samples
        )
        counts = {"distinct jobs": len({job["id"] for job in self.ended}), "listed": len(listed), "endings": endings}
        return wrong + [
            f"{count} {what} for {self._jobs} requests" for what, count in counts.items() if count != self._jobs
        ]

    def _faults_of(self, job: dict[str, Any], listed: dict[str, Any] | None) -> list[str]:
        if job["status"] != "succeeded":
            return [f"is {job['status']}: {job['error']}"]
        checks = {
            "was lost, or changed after its end": listed == job,
            "did not finish once": self._ask("GET", f"/v1/jobs/{job['id']}/logs").text.count("Succeeded.") == 1,
            "has no verified bundle": job["verification"]["status"] == "passed" and job["artifacts"],
        }
        for artifact in job["artifacts"]:
            digest = hashlib.sha256(self._ask("GET", artifact["url"]).content).hexdigest()
            checks[f"has a damaged {artifact['name']}"] = digest == artifact["sha256"]
        return [fault for fault, holds in checks.items() if not holds]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--jobs", type=int, default=200)
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--embedded", action="store_true", help="SQLite and a folder, instead of the three servers")
    options = parser.parse_args()
    with ExitStack() as stack:
        servers = [stack.enter_context(kind()) for kind in (() if options.embedded else (Postgres, S3))]
        folder = Path(stack.enter_context(tempfile.TemporaryDirectory()))
        setup, began = stack.enter_context(Setup(folder, *servers, shows_logs=False)), time.monotonic()
        run = FaultRun(setup, jobs=options.jobs, seed=options.seed, seconds_per_round=8)
        wrong = run.run()
    print(f"{len(run.ended)} jobs in {time.monotonic() - began:.0f} s, with these faults: {dict(run.faults)}")
    print(f"Jobs by their attempts: {dict(sorted(Counter(job['attempts'] for job in run.ended).items()))}")
    print(f"Artifacts checked: {sum(len(job['artifacts']) for job in run.ended)}")
    print("\n".join(wrong) or "None was lost, none finished twice, and every artifact matches its digest.")
    sys.exit(bool(wrong))


if __name__ == "__main__":
    main()
