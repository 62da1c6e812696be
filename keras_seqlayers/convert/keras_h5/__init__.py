"""The `.h5` files of Keras 1 and 2."""
