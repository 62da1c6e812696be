"""The graph as expressions whose shapes are known in terms of the inputs' sizes."""
