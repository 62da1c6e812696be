"""The importer of Deeplearning4j's zips."""
