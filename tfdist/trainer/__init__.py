"""One training run: read the options, assemble the job, train, report. A client of the library."""
