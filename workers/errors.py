"""What can go wrong around a compile, as opposed to inside it."""

from compiler.errors import CompilerBug, KilnError, LimitExceeded


class InvalidSettings(KilnError):
    code = "invalid_settings"
    title = "The service's settings are not valid"


class InvalidRequest(KilnError):
    code = "invalid_request"
    title = "The request is not valid"


class Unauthorized(KilnError):
    code = "unauthorized"
    title = "The request needs a valid token"


class Forbidden(KilnError):
    code = "forbidden"
    title = "The request comes from elsewhere"


class UnknownFile(KilnError):
    code = "unknown_file"
    title = "A file has not been uploaded"


class IdempotencyConflict(KilnError):
    code = "idempotency_conflict"
    title = "The idempotency key belongs to another request"


class TooManyJobs(KilnError):
    code = "too_many_jobs"
    title = "The quota of queued jobs is used up"


class StorageFull(KilnError):
    code = "storage_full"
    title = "The quota of stored bytes is used up"


class NotFound(KilnError):
    code = "not_found"
    title = "Not found"


class JobEnded(KilnError):
    code = "job_ended"
    title = "The job has already ended"


class NoResult(KilnError):
    code = "no_result"
    title = "The job has no result"


class WorkerLost(KilnError):
    code = "worker_lost"
    title = "No worker finished the job"


class Unavailable(KilnError):
    code = "unavailable"
    title = "The service is unavailable"


def as_kiln_error(error: Exception) -> KilnError:
    """Gives a code to whatever a compile raised."""
    if isinstance(error, KilnError):
        return error
    if isinstance(error, MemoryError):
        return LimitExceeded(
            "The compile ran out of memory. Lower the typical and largest sizes in `dims`, or allow it more memory."
        )
    return CompilerBug(f"The compiler failed unexpectedly: {type(error).__name__}: {error}")
