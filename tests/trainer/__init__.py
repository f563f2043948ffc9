"""`python -m tfdist.train` and its sister commands, from their flags to their files."""
