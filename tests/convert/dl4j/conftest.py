import pytest

from keras_seqlayers.convert.dl4j.importer import import_zip
from tests.convert.dl4j import reference


@pytest.fixture
def path(tmp_path):
    return tmp_path / "model.zip"


@pytest.fixture
def imported(path):
    """Writes a MultiLayerNetwork of these pieces, and imports it."""

    def write_and_import(pieces, **options):
        return import_zip(reference.write(path, reference.stack_config(pieces), pieces, **options))

    return write_and_import
