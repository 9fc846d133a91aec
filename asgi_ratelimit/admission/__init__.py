"""Admitting one request or call, whatever it came by: `Demand` -> `admit` -> `Receipt`."""
