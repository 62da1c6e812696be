"""Rewrites that keep every number and bring the values closer to native layers."""
