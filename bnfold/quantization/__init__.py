"""Turns a float model into an int8 one: a plan, the steps that improve it, and one writer."""
