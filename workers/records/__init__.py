"""The job database: what users do to it is in `jobs.py`, and what workers do is in `leases.py`."""

from workers.records.database import Database
from workers.records.jobs import Jobs
from workers.records.leases import Lease, Leases
from workers.records.tables import Job, JobFile, LogLine, Role

__all__ = ["Database", "Job", "JobFile", "Jobs", "Lease", "Leases", "LogLine", "Role"]
