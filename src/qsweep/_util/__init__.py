"""General helpers that do not depend on the model: errors, validation, text and hardware."""
