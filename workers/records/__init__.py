"""The job database. What users do to it is in `jobs.py`, and what workers do is in `leases.py`."""

from workers.records.backlog import Lane
from workers.records.database import OUTAGES, Database
from workers.records.deliveries import Deliveries, Delivery, Fault
from workers.records.endings import Outcome
from workers.records.fleet import Fleet
from workers.records.jobs import Input, Jobs, Order
from workers.records.leases import Lease, Leases
from workers.records.ledger import Ledger
from workers.records.tables import Blob, Job, JobFile, LogLine, Role, StoredFile, Token
from workers.records.tokens import Caller, Tokens

__all__ = [
    "OUTAGES",
    "Blob",
    "Caller",
    "Database",
    "Deliveries",
    "Delivery",
    "Fault",
    "Fleet",
    "Input",
    "Job",
    "JobFile",
    "Jobs",
    "Lane",
    "Lease",
    "Leases",
    "Ledger",
    "LogLine",
    "Order",
    "Outcome",
    "Role",
    "StoredFile",
    "Token",
    "Tokens",
]
