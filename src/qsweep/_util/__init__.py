"""General helpers that know nothing of networks: errors, validation and the machine."""
