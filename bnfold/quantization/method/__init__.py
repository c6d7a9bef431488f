"""The techniques that improve a plan. steps.py applies those that every model gets; ../planner.py picks the others."""
