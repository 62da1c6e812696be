"""The sequence layers."""
