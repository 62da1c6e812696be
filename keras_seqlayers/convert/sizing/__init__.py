"""Sets free the sizes that a file has built in: the number of rows, and of steps."""
