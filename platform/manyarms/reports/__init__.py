"""Reports: the figures that a job describes, their charts, and the HTML page."""
