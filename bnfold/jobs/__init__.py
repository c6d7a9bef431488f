"""Carries out each command, for the command line and the public functions alike.

Imports are late on purpose: the child process starts first, and this process never imports onnxruntime.
"""
