"""Jobs: their records, files, queue and guarded child process.

The job's row is the truth, and its Celery task holds only its id.
`attempt.py` follows one job from claim to result.
"""
