"""A TensorFlow graph as plain Python, and the questions that every stage asks of it."""
