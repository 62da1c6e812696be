"""Follows time through a model, so that each row gets its unpadded result or a refusal."""
