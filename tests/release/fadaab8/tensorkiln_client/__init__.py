"""A client of the Tensorkiln service. It imports nothing of the compiler or of the service.

with Client("http://127.0.0.1:8000") as client:
    job = client.submit("model.onnx", {"target": "x86-64-v3"})
    client.download(client.wait(job.id), "bundle")
"""

from tensorkiln_client.bundle import check_bundle
from tensorkiln_client.client import DEFAULT_URL, Client
from tensorkiln_client.errors import ClientError
from tensorkiln_client.models import Artifact, Job, JobPage, Problem, Status

__all__ = ["DEFAULT_URL", "Artifact", "Client", "ClientError", "Job", "JobPage", "Problem", "Status", "check_bundle"]
