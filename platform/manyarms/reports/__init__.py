"""Reports: the figures that a job describes, their interactive charts, and the HTML page."""
