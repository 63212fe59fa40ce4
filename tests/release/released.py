"""What the first release wrote and shipped, as `record.py` has kept it."""

import hashlib
import json
import shutil
import sqlite3
from contextlib import closing
from pathlib import Path

COMMIT = "fadaab8"
FOLDER = Path(__file__).parent / COMMIT

TOKENS = {"default": "kiln_default", "search": "kiln_search"}
SPEC = {"target": "x86-64-v2", "dims": {"batch": {"min": 1, "max": 8}}}
REPEATED = {"spec": SPEC, "labels": {"case": "cached"}, "headers": {"Idempotency-Key": "release-1"}}


def is_kept(artifact):
    return artifact in ("manifest.json", "placement.json", "verification.json", "src/kernels0.c", "src/program.c")


def model():
    return bytes.fromhex((FOLDER / "model.hex").read_text())


def answers(tenant):
    return json.loads((FOLDER / "answers.json").read_text())[tenant]


def job(case):
    """The job that has this `case` label, as the release's API described it."""
    [found] = [each for tenant in TOKENS for each in answers(tenant)["jobs"] if each["labels"]["case"] == case]
    return found


def kept_files(job):
    """The contents of the job's kept artifacts, by their names."""
    stored = {path.name: path for path in (FOLDER / "files").rglob("*")}
    return {each["name"]: stored[each["sha256"]].read_bytes() for each in job["artifacts"] if is_kept(each["name"])}


def write_reports(case, folder):
    """Fills the folder as `kiln compile` did for the job, as far as its files are kept."""
    for name, content in kept_files(job(case)).items():
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_bytes(content)
    return folder


def write_data_folder(data):
    shutil.copytree(FOLDER / "files", data / "files")
    digest = hashlib.sha256(model()).hexdigest()
    for tenant in (data / "files", data / "files/tenants/search"):
        (tenant / "sha256" / digest[:2]).mkdir(exist_ok=True)
        (tenant / "sha256" / digest[:2] / digest).write_bytes(model())
    with closing(sqlite3.connect(data / "jobs.db")) as database:
        database.executescript((FOLDER / "jobs.sql").read_text())
