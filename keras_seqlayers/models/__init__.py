"""The model classes, their batches and their scores, and the ways from a stock model to them."""
