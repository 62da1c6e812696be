"""What an imported model needs in order to load. Nothing here imports TensorFlow."""
