"""What the schedules of CPUs and of devices share."""
