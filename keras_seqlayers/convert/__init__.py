"""From a TensorFlow file to a Keras model."""
