"""Read-only queries on a monitor."""
