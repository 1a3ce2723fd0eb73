"""What is in a model or in a library, found without running either."""
