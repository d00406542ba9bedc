"""What each layer stores between steps, and who owns which page of it."""
