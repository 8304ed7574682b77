"""What a consumer is handed."""
