"""The command line: flags, commands and terminal output."""
