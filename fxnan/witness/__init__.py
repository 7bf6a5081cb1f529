"""Inputs that make a finding happen."""
