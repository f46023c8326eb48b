"""The job protocol, and the experiment files that describe a job."""
