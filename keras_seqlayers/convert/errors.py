"""The importer's one error."""


class GraphImportError(ValueError):
    """A model cannot be read, or cannot be imported so that it equals TensorFlow."""
