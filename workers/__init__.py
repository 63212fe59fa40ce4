"""Jobs: their records, files, queue and guarded child process.

The job's row is the truth, and a message only wakes a worker. `attempt.py` follows one job from claim to result.
"""
