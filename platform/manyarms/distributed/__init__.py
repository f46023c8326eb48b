"""Running a job, whatever its kind: on this machine or on a Ray cluster."""
