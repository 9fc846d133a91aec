"""Fuzzing of the parsers, in process.

`scripts/fuzz` runs each target under atheris, and pytest gives each a short seeded run.
"""
