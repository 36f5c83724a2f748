"""Stop strings, matched on bytes."""
