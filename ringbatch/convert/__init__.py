"""Images converted on their way into a ring."""
