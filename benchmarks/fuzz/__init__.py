"""Coverage-guided fuzzing of the parsers, in process. Run it with scripts/fuzz."""
