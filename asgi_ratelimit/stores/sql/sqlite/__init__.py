"""`sqlite:///file.db`: budgets for one host, which outlive its reboots."""
