"""What rules are written in: where a tensor has time, a call to plan, and how to run it."""
