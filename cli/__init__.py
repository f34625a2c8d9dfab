"""The command line: parse, submit, print."""
