"""The experiments themselves: each measures, and returns a Result. None of them draws."""
