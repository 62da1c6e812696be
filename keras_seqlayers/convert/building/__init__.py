"""From values to Keras layers, and from those to a model."""
