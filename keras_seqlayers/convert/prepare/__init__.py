"""The passes of `load_graph`, which turn a graph as it was saved into one that only predicts."""
