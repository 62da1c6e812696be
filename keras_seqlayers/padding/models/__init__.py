"""Calls on whole models. They build on `layers`, which builds on the rest of `padding`."""
