"""The way from the names that a user gives to models on their devices."""
