"""Code that the analysis cannot see into: it is tried on small inputs, with and without padding."""
