"""Jobs: their records, files, queue and guarded child process."""
