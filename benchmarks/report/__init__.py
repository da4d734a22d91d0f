"""Generate the docs' tables and charts from the result files: `make report`."""
