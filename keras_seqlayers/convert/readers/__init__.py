"""File to graph. Readers parse; they never run what a file holds."""
