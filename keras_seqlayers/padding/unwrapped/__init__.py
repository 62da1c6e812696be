"""Our layers in a plain Keras model: they find the mask that Keras has dropped, or refuse."""
