"""The rules of docs/guarantees.md, on real worker processes."""
