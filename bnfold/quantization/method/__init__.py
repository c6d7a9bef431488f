"""The steps that improve a plan. steps.py runs those that every model gets, and ../planner.py chooses the others."""
