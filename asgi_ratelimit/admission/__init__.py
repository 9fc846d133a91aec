"""Admitting one request or call, whatever it came by: `Subject` -> `admit` -> `Receipt`."""
