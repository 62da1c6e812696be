"""The check of an imported model against TensorFlow."""
