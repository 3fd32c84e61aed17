"""From a log to a decision, with no true model."""
