"""The steps that improve a plan. `table` lists them in order."""
