"""Runs a model where it will be deployed. Only the child process imports this."""
